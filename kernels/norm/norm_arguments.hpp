#pragma once

#include <everkernel/tile.hpp>

namespace everkernel::detail {

struct NormArguments {
  In<void> input;
  In<float> gains;
  In<float> bias;
  In<std::int32_t> picked_rows;
  In<std::int32_t> order;
  In<std::int32_t> live_rows;
  InOut<void> output;
  int rows;
  int input_rows;
  int columns;
  /// One, which all threads share, or one for each warp.
  int rows_per_tile;
  float epsilon;

  EVERKERNEL_PORTABLE bool is_live(int row) const { return row < rows && (live_rows.empty() || row < live_rows[0]); }

  EVERKERNEL_PORTABLE int source_of(int row) const {
    const int source = picked_rows.empty() ? row : picked_rows[row];
    if (source < 0) return 0;
    return source < input_rows ? source : input_rows - 1;
  }
};

}  // namespace everkernel::detail
