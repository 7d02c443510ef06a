// The task types that a Decoder adds to a model's own.
#pragma once

#include <everkernel/task.hpp>

#include "kernels/step/begin_step.hpp"
#include "kernels/step/transfer.hpp"

namespace everkernel::detail {

/// For 1 row, whose arguments are small enough to be staged in shared memory, and for kStepRows.
template <int kRows>
TaskType<BeginStepArguments<kRows>> begin_step_type();

TaskType<TransferArguments> transfer_type();

}  // namespace everkernel::detail
