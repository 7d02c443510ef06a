// What the two grouped products share. A *job* is one strip of one expert's matrix, times one group's input. Each warp
// does one job at a time, so a stage holds a piece of up to eight strips, and no sums pass between warps.
#pragma once

#include <kernels/common/hand_off.cuh>
#include <kernels/experts/arguments.hpp>
#include <kernels/gemm/activation.cuh>
#include <kernels/gemm/compressed.cuh>

namespace everkernel::detail {

inline constexpr int kJobsAtOnce = kStreamingThreads / 32;

template <class Format>
struct ExpertStages {
  using Codes = typename Format::Codes;
  static constexpr int kUnitColumns = Format::kUnitSteps * kBlockSide;
  /// As many as in a stage of the narrow GEMM.
  static constexpr int kUnits = kJobsAtOnce * (64 / Format::kCodeBits / Format::kUnitSteps);
  static constexpr int kCapacity = kUnits * Format::kMostUnitBytes;

  /// Loads the strips of `jobs` jobs, `span` units of each to a stage. Lane i names job i.
  static __device__ void load(const GroupedArguments& arguments, int expert, int strip, int jobs, int span,
                              LoadingTile& tile) {
    const std::uint32_t unit_bytes = Format::matrix_of(arguments).unit_bytes;
    const int units = arguments.shape.units;
    const char* source = weights_of(arguments, expert) + std::size_t{unit_bytes} * units * strip;
#pragma unroll 1
    for (int unit = 0; unit < units; unit += span) {
      tile.gather(source, min(span, units - unit) * unit_bytes, jobs);
      tile.commit();
      source += span * unit_bytes;
    }
  }

  /// Unpacks unit `index` of a stage. Returns a word that depends on every load.
  static __device__ std::uint32_t read(Codes& codes, const GroupedArguments& arguments, int expert, const void* stage,
                                       int index, unsigned lane) {
    // A compressed unit finds its record from the start of its own matrix.
    const In<void> own(
        Span<const void>(weights_of(arguments, expert), arguments.weights.bytes() - arguments.expert_bytes * expert));
    const StoredMatrix<In<void>> matrix{own, Format::matrix_of(arguments).unit_bytes};
    const auto unit_at = [&](int /*only*/) { return static_cast<const char*>(stage) + index * matrix.unit_bytes; };
    return Format::template read<1>(&codes, matrix, unit_at, lane);
  }

  static __device__ const char* weights_of(const GroupedArguments& arguments, int expert) {
    return arguments.weights.as<const char>() + arguments.expert_bytes * expert;
  }
};

/// Turns a job's sums into outputs. A lane has an upper and a lower row of the strip, for two pairs in each 8.
template <class Number>
class JobOutput {
 public:
  __device__ JobOutput(const GroupedArguments& arguments, int expert, int strip, unsigned lane)
      : arguments_(arguments), column_(strip * (arguments.shape.gated ? 8 : kBlockSide) + lane / 4) {
    if (arguments.bias.empty()) return;
    const GroupedShape& shape = arguments.shape;
    const float* bias = arguments.bias_of(expert) + column_;
    bias_ = {bias[0], shape.gated ? bias[shape.outputs] : has_lower() ? bias[8] : 0};
  }

  /// Of the upper and the lower row. A gated strip has only the first.
  __device__ float2 values(float upper, float lower) const {
    const GroupedShape& shape = arguments_.shape;
    upper += bias_.x;
    lower += bias_.y;
    if (shape.swiglu_limit != 0) clamp_swiglu(upper, lower, shape.swiglu_limit);
    if (shape.activation != Activation::none) upper = activate(shape.activation, upper);
    if (shape.gated) return {upper * lower, 0};
    return {upper, shape.activation != Activation::none ? activate(shape.activation, lower) : lower};
  }

  /// The whole warp calls it. A negative pair stores nothing.
  __device__ void store(int pair, float upper, float lower) const {
    const float2 both = values(upper, lower);
    store_one(pair, column_, both.x);
    if (has_lower()) store_one(pair, column_ + 8, both.y);
  }

 private:
  /// The same for all lanes, since the outputs are a multiple of 8.
  __device__ bool has_lower() const { return !arguments_.shape.gated && column_ + 8 < arguments_.shape.outputs; }

  __device__ void store_one(int pair, int column, float value) const {
    const GroupedShape& shape = arguments_.shape;
    const std::size_t index = static_cast<std::size_t>(pair) * shape.outputs + column;
    if (shape.output_type == DataType::fp32) {
      if (pair >= 0) hand(arguments_.output.as<float>() + index, value, shape.hands_off);
      return;
    }
    const std::uint32_t word = pack_pair<Number>(value, __shfl_down_sync(0xFFFFFFFF, value, 4));
    if (pair < 0 || column % 2 != 0) return;
    std::uint32_t* to = arguments_.output.as<std::uint32_t>() + index / 2;
    if (shape.hands_off) {
      hand_pair(to, word);
    } else {
      *to = word;
    }
  }

  const GroupedArguments& arguments_;
  int column_;
  float2 bias_{};
};

}  // namespace everkernel::detail
