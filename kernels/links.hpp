// Quicker ways for a task to pass values to and from its neighbours in a Graph than plain rows behind a counter.
#pragma once

namespace everkernel::detail {

struct Links {
  // Hand-offs, for up to 8 rows.
  bool polls_input = false;
  bool polls_residual = false;
  bool hands_off = false;
  // The order of kernels/common/tiled.hpp, for a wide GEMM. Such a buffer has tiled_rows(rows) rows.
  bool tiled_input = false;
  bool tiled_output = false;
  // The values that a task takes and gives keep it in order with its scratch's other users, so it need not declare it.
  bool hides_scratch = false;
};

}  // namespace everkernel::detail
