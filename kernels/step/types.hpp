// The task types that a Decoder adds to a model's own.
#pragma once

#include <everkernel/task.hpp>

#include "kernels/step/begin_step.hpp"
#include "kernels/step/transfer.hpp"

namespace everkernel::detail {

TaskType<BeginStepArguments> begin_step_type();
TaskType<TransferArguments> transfer_type();

}  // namespace everkernel::detail
