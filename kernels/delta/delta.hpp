// The middle of a gated DeltaNet layer: the convolution, the delta rule and the gated norm, as one task.
#pragma once

#include <everkernel/numbers.hpp>
#include <everkernel/task.hpp>

#include "kernels/delta/arguments.hpp"

namespace everkernel::detail {

/// Throws InvalidArgument unless the task can run it.
void check_delta_shape(const DeltaShape& shape);

/// `type` is the output's: bf16 or fp16.
Task gated_delta_rule(const DeltaShape& shape, DataType type, const DeltaArguments& arguments);

}  // namespace everkernel::detail
