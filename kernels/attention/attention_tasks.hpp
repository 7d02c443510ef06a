// Attention that is linked to its neighbours in a Graph.
#pragma once

#include <everkernel/attention.hpp>

#include "kernels/links.hpp"

namespace everkernel::detail {

/// Whether it can poll, hand off and hide its scratch.
bool can_poll(const AttentionShape& shape);

/// As `attention`. Hand-offs are for up to kMaxRows rows of plain output. An
/// unused row is not awaited, and on the GPU hands off zeros.
std::vector<Task> attention_tasks(const Attention& description, const Links& links);

}  // namespace everkernel::detail
