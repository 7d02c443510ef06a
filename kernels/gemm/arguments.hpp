// The arguments of the GEMM's tasks.
#pragma once

#include <everkernel/tile.hpp>

#include <kernels/gemm/packed_layout.hpp>

namespace everkernel::detail {

/// `Weights` is Constant<void> or Streamed<void>.
template <class Weights>
struct GemmArguments {
  Weights weights;
  In<void> input;
  In<float> norm;
  In<float> bias;
  In<float> residual;
  In<std::int32_t> live_rows;
  Out<void> output;
  int rows;
  int outputs;  // In a row of `output`.
  int strips;
  float norm_epsilon;
  Activation activation;
};

}  // namespace everkernel::detail
