// The order of the 16-bit activations that a medium or wide GEMM reads. They lie in pieces of 32 columns, and a piece
// in blocks of 8 rows, so any run of rows over 32 columns is contiguous. Inside a block:
//
//   up to 32 rows   row 0: columns 0 1 8 9 16 17 24 25, 2 3 10 11 18 19 26 27, ...; row 1: ...
//                   16 bytes are one lane's part of two B operands of mma.
//   more            columns 0 to 7: row 0, row 1, ... row 7; columns 8 to 15: ...
//                   These are the squares that wgmma and ldmatrix read.
//
// A norm's gains may be in the values while its scale is left to the GEMM. Then floats follow the values,
// [parts][square_pitch], whose sum over the parts is each row's mean square before the gains.
#pragma once

#include <kernels/common/fragment.hpp>

namespace everkernel::detail {

inline constexpr int kTiledColumns = 32;

/// The most rows of a medium GEMM.
inline constexpr int kMediumRows = 32;

/// The rows that memory is set aside for.
EVERKERNEL_PORTABLE constexpr int tiled_rows(int rows) { return ceil_div(rows, 8) * 8; }

/// In a matrix of `rows` rows, if it has the order of squares.
template <class Index = std::size_t>
EVERKERNEL_PORTABLE constexpr Index square_index(unsigned row, unsigned column, int rows) {
  const Index block = (Index{column / kTiledColumns} * tiled_rows(rows) + row / 8 * 8) * kTiledColumns;
  return block + column % kTiledColumns / 8 * 64 + row % 8 * 8 + column % 8;
}

/// In a matrix of `rows` rows.
EVERKERNEL_PORTABLE constexpr unsigned tiled_index(unsigned row, unsigned column, int rows) {
  if (rows > kMediumRows) return square_index<unsigned>(row, column, rows);
  const unsigned block = (column / kTiledColumns * tiled_rows(rows) + row / 8 * 8) * kTiledColumns;
  return block + row % 8 * kTiledColumns + column % 8 / 2 * 8 + column % kTiledColumns / 8 * 2 + column % 2;
}

EVERKERNEL_PORTABLE constexpr int square_pitch(int rows) {
  return rows > 16 && rows <= kMediumRows ? kMediumRows : tiled_rows(rows);
}

/// A GEMM that writes the values gives a part for each so many columns.
EVERKERNEL_PORTABLE constexpr int square_part_columns(int rows) { return kBlockSide * (rows <= kMediumRows ? 1 : 8); }

template <class T>
EVERKERNEL_PORTABLE float* squares_in(T* values, int rows, int padded_columns) {
  return reinterpret_cast<float*>(values + std::size_t{1} * tiled_rows(rows) * padded_columns);
}

template <class T>
EVERKERNEL_PORTABLE const float* squares_in(const T* values, int rows, int padded_columns) {
  return squares_in(const_cast<T*>(values), rows, padded_columns);
}

}  // namespace everkernel::detail
