// The order in which weights and the KV cache store a 16 x 16 block: that of mma's A operand, so that a lane takes its
// whole fragment with one 16-byte load and no bank conflict.
#pragma once

#include <everkernel/portable.hpp>

namespace everkernel::detail {

inline constexpr int kBlockSide = 16;
inline constexpr int kBlockElements = kBlockSide * kBlockSide;
inline constexpr int kBlockBytes = 2 * kBlockElements;

EVERKERNEL_PORTABLE constexpr int ceil_div(int value, int step) { return (value + step - 1) / step; }
EVERKERNEL_PORTABLE constexpr int smaller(int a, int b) { return a < b ? a : b; }
EVERKERNEL_PORTABLE constexpr int larger(int a, int b) { return a > b ? a : b; }

EVERKERNEL_PORTABLE constexpr int fragment_index(unsigned row, unsigned column) {
  return static_cast<int>(row % 8 * 32 + column % 8 / 2 * 8 + column / 8 * 4 + row / 8 * 2 + column % 2);
}

}  // namespace everkernel::detail
