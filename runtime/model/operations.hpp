// A step is first recorded as descriptions, which still tell who makes and who uses each value.
#pragma once

#include <everkernel/attention.hpp>

#include <variant>
#include <vector>

#include "kernels/norm/norm.hpp"
#include "runtime/model/state.hpp"
#include "runtime/model/workspace.hpp"

namespace everkernel::detail {

using Operation = std::variant<Gemm, Attention, Norm, Task>;

/// For a step whose buffers have been checked.
std::vector<Operation> record_step(const ModelState& model, const ForwardStep& step, const Workspace& work);

/// `hidden` is the only value that a family's own tasks and the caller may read. Throws InvalidArgument.
std::vector<Task> lower(const std::vector<Operation>& operations, Span<const void> hidden, Span<void> hand_offs);

}  // namespace everkernel::detail
