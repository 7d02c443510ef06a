// The order of the 16-bit activations that a wide GEMM reads: that of wgmma's B operand in shared memory, so that any
// run of rows, over 32 columns, is one copy.
#pragma once

#include <kernels/common/fragment.hpp>

namespace everkernel::detail {

inline constexpr int kTiledColumns = 32;

/// The rows that memory is set aside for.
EVERKERNEL_PORTABLE constexpr int tiled_rows(int rows) { return ceil_div(rows, 8) * 8; }

/// In a matrix of `rows` rows. Each square of 8 rows by 8 columns is contiguous and row-major.
EVERKERNEL_PORTABLE constexpr unsigned tiled_index(unsigned row, unsigned column, int rows) {
  return (column / kTiledColumns * tiled_rows(rows) + row / 8 * 8) * kTiledColumns + column % kTiledColumns / 8 * 64 +
         row % 8 * 8 + column % 8;
}

}  // namespace everkernel::detail
