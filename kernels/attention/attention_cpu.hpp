// The CPU versions of the attention tasks. A row's result does not depend on the other rows or on the number of tiles.
#pragma once

#include "kernels/attention/arguments.hpp"

namespace everkernel::detail {

/// Both throw InvalidArgument if the page table does not lead into the cache. `type` is the output's.
void append_on_cpu(const CacheLayout& layout, DataType type, const RareAttentionArguments& arguments, Tile tile);
/// Also appends, unless `appended` is empty.
void attend_on_cpu(const CacheLayout& layout, DataType type, const RareAttentionArguments& arguments, Tile tile);

}  // namespace everkernel::detail
