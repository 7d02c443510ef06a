// The bounds of the segments.
#pragma once

#include <everkernel/sort/arguments.hpp>
#include <everkernel/sort/intrinsics.cuh>

namespace everkernel::detail::sort {

// An input without segments is one segment.
struct Segments {
  SortIntegers offsets;
  U64 count;
  U64 items;  // segments are cut off here

  __device__ __forceinline__ U64 begin(U64 segment) const {
    return offsets ? least(offsets[segment], items) : segment * items;
  }

  // The first segment that begins at `position` or later, or `count`. The lanes of a warp probe together.
  __device__ __forceinline__ U64 first_from(U64 position) const {
    U64 low = 0;
    U64 high = count;
    while (low < high) {
      const U64 step = ceil_div<U64>(high - low, kLanes);
      const U64 probe = low + lane_index() * step;
      const U32 earlier = __popc(__ballot_sync(kAllLanes, probe < high && begin(probe) < position));
      if (earlier == 0) break;
      high = least(high, low + earlier * step);
      low += (earlier - 1) * step + 1;
    }
    return low;
  }
};

}  // namespace everkernel::detail::sort
