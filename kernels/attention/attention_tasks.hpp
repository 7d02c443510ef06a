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

/// What those tasks need with Links::matches_one_row. Only such tasks of the same shape and rows may share it.
std::size_t matching_scratch_bytes(const AttentionShape& shape, int rows);

}  // namespace everkernel::detail
