// The arguments of the task that ends a block with a norm.
#pragma once

#include <everkernel/attention_row.hpp>
#include <everkernel/hand_off.hpp>

namespace everkernel::detail {

/// output = scale * (residual + norm(x)), where x is `first`, or else norm(first) + norm(second). All are RMSNorms.
struct AddNormedArguments {
  Handed<float> residual;  ///< [rows][width], as the next two and the output are.
  Handed<float> first;
  Handed<float> second;   ///< Optional.
  In<float> gains;        ///< [width]
  In<float> inner_gains;  ///< With `second`, [2][width].
  In<float> scale;        ///< One number. Optional.
  In<AttentionRow> rows;
  Out<float> output;  ///< Unused rows become zero.
  int width;
  float epsilon;
  bool hands_off;
};

}  // namespace everkernel::detail
