// Turns a job's sums into outputs. A *job* is one strip of one expert's matrix, times one group's input.
#pragma once

#include <kernels/common/hand_off.cuh>
#include <kernels/common/mma.cuh>
#include <kernels/experts/arguments.hpp>
#include <kernels/gemm/activation.cuh>

namespace everkernel::detail {

/// A lane has an upper and a lower row of the strip, as in mma's sums.
template <class Number>
class JobOutput {
 public:
  template <class Arguments>
  __device__ JobOutput(const Arguments& arguments, int expert, int strip, unsigned lane)
      : column_(strip * (arguments.shape.gated ? 8 : kBlockSide) + lane / 4) {
    if (arguments.bias.empty()) return;
    const GroupedShape& shape = arguments.shape;
    const float* bias = arguments.bias_of(expert) + column_;
    bias_ = {bias[0], shape.gated ? bias[shape.outputs] : column_ + 8 < shape.outputs ? bias[8] : 0};
  }

  /// Of the upper and the lower row. A gated strip has only the first.
  __device__ float2 values(const GroupedShape& shape, float upper, float lower) const {
    upper += bias_.x;
    lower += bias_.y;
    if (shape.swiglu_limit != 0) clamp_swiglu(upper, lower, shape.swiglu_limit);
    if (shape.activation != Activation::none) upper = activate(shape.activation, upper);
    if (shape.gated) return {upper * lower, 0};
    return {upper, shape.activation != Activation::none ? activate(shape.activation, lower) : lower};
  }

  /// The whole warp calls it, and lanes that are 4 apart have the same pair. A negative one stores nothing.
  __device__ void store(const GroupedShape& shape, void* output, int pair, float upper, float lower) const {
    const float2 both = values(shape, upper, lower);
    store_one(shape, output, pair, column_, both.x);
    if (!shape.gated) store_one(shape, output, column_ + 8 < shape.outputs ? pair : -1, column_ + 8, both.y);
  }

 private:
  static __device__ void store_one(const GroupedShape& shape, void* output, int pair, int column, float value) {
    const std::size_t index = std::size_t{static_cast<unsigned>(pair)} * static_cast<unsigned>(shape.outputs) + column;
    if (shape.output_type == DataType::fp32) {
      if (pair >= 0) hand(static_cast<float*>(output) + index, value, shape.hands_off);
      return;
    }
    const std::uint32_t word = pack_pair<Number>(value, __shfl_down_sync(0xFFFFFFFF, value, 4));
    if (pair < 0 || column % 2 != 0) return;
    std::uint32_t* to = static_cast<std::uint32_t*>(output) + index / 2;
    if (shape.hands_off) {
      hand_pair(to, word);
    } else {
      *to = word;
    }
  }

  int column_;
  float2 bias_{};
};

}  // namespace everkernel::detail
