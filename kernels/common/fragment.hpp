// Blocks of 16 x 16, which mma takes as its A operand.
#pragma once

#include <everkernel/portable.hpp>

namespace everkernel::detail {

inline constexpr int kBlockSide = 16;

EVERKERNEL_PORTABLE constexpr int ceil_div(int value, int step) { return (value + step - 1) / step; }
EVERKERNEL_PORTABLE constexpr int smaller(int a, int b) { return a < b ? a : b; }
EVERKERNEL_PORTABLE constexpr int larger(int a, int b) { return a > b ? a : b; }

/// Counts the 8 elements of each lane in turn.
EVERKERNEL_PORTABLE constexpr int fragment_index(unsigned row, unsigned column) {
  return static_cast<int>(row % 8 * 32 + column % 8 / 2 * 8 + column / 8 * 4 + row / 8 * 2 + column % 2);
}

}  // namespace everkernel::detail
