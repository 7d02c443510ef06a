// Quicker ways for a task to pass values to and from its neighbours in a Graph than plain rows behind a counter.
#pragma once

#include <everkernel/task.hpp>

namespace everkernel::detail {

struct Links {
  // Hand-offs, for up to 8 rows.
  bool polls_input = false;
  bool polls_residual = false;
  bool hands_off = false;
  // The order of kernels/common/tiled.hpp, for a medium or wide GEMM. Such a buffer has tiled_rows(rows) rows.
  bool tiled_input = false;
  bool tiled_output = false;
  // A GEMM also writes its output to `normed`, as the tiled input of one that has the gains `next_norm`.
  Span<const float> next_norm{};
  Span<void> normed{};
  // The values that a task takes and gives keep it in order with its scratch's other users, so it need not declare it.
  bool hides_scratch = false;
  // No other GEMM of the Graph has weights of its format, so it shares no variant and may take a narrower one.
  bool has_own_format = false;
  // For up to 8 rows: each gets the very bits that it has in a task of one row.
  bool matches_one_row = false;
  // Nobody reads an attention's output, so it has none.
  bool only_appends = false;
};

}  // namespace everkernel::detail
