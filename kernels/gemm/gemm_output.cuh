// The GEMM's epilogue: adds up the warps' sums, applies bias, gate and residual, and stores.
#pragma once

#include <kernels/gemm/gemm_input.cuh>

namespace everkernel::detail {

/// The warps' sums for one strip and 8 rows. There are two, used in turn, so that each use needs only one barrier.
struct WarpSums {
  float4 fragments[2][kGemmWarps][32];
};

/// Each of the first threads looks after one output of one of 8 rows.
template <class Output, bool kFolded, bool kBias, bool kGated, bool kResidual>
class OutputStage {
 public:
  template <class Arguments>
  __device__ OutputStage(const Arguments& arguments, int rows, std::uint32_t thread, WarpSums& shared)
      : output_(arguments.output),
        residual_(arguments.residual),
        bias_(arguments.bias.data()),
        outputs_(arguments.outputs),
        rows_(rows),
        thread_(thread),
        shared_(shared) {}

  /// Called before the strip is multiplied, which hides the load.
  __device__ float fetch_residual(int strip, int row_tile) const {
    if constexpr (!kResidual) return 0;
    return is_mine(strip, row_tile) ? residual_.load(index(strip, row_tile)) : 0;
  }

  __device__ void finish(int strip, int row_tile, const float (&sums)[4], float residual, StreamingTile& tile) {
    float4 fragment{sums[0], sums[1], sums[2], sums[3]};
    if constexpr (kFolded) {
      fragment.x = sum_across_lanes<1, 2>(sums[0] + sums[1]);
      fragment.z = sum_across_lanes<1, 2>(sums[2] + sums[3]);
    }
    turn_ ^= 1;
    shared_.fragments[turn_][thread_ / 32][thread_ % 32] = fragment;
    tile.sync();
    if (!is_mine(strip, row_tile)) return;

    const int column = strip * kWidth + within();
    float value = total(within());
    if constexpr (kBias) value += bias_[column];
    if constexpr (kGated) {
      const float up = total(within() + 8) + (kBias ? bias_[outputs_ + column] : 0);
      value = __fdividef(value, 1 + __expf(-value)) * up;
    }
    output_.store(index(strip, row_tile), kResidual ? value + residual : value);
  }

 private:
  static constexpr int kWidth = kGated ? 8 : kBlockSide;

  __device__ int within() const { return thread_ % kWidth; }
  __device__ int row() const { return thread_ / kWidth; }

  __device__ bool is_mine(int strip, int row_tile) const {
    return row() < 8 && 8 * row_tile + row() < rows_ && strip * kWidth + within() < outputs_;
  }

  __device__ int index(int strip, int row_tile) const {
    return (8 * row_tile + row()) * outputs_ + strip * kWidth + within();
  }

  __device__ float total(int strip_row) const {
    const int lane = strip_row % 8 * 4 + row() / 2, element = strip_row / 8 * 2 + row() % 2;
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < kGemmWarps; ++warp) sum += (&shared_.fragments[turn_][warp][lane].x)[element];
    return sum;
  }

  Activations<Output> output_;
  Activations<const float> residual_;
  const float* bias_;
  int outputs_;
  int rows_;
  std::uint32_t thread_;
  WarpSums& shared_;
  int turn_ = 0;
};

}  // namespace everkernel::detail
