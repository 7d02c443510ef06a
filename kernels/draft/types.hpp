// The task types that a drafter adds to a Decoder's.
#pragma once

#include <everkernel/task.hpp>

#include "kernels/draft/cycle.hpp"
#include "kernels/draft/moves.hpp"

namespace everkernel::detail {

TaskType<AcceptArguments> accept_drafts_type();
TaskType<BeginPassArguments> begin_pass_type();
TaskType<SpreadArguments> spread_logits_type();
TaskType<PlaceArguments> place_drafts_type();

TaskType<CopyColumnsArguments> copy_columns_type();
TaskType<CarryArguments> carry_rows_type();

}  // namespace everkernel::detail
