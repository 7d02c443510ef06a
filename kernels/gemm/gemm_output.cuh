// The GEMM's epilogue: adds up the warps' sums, applies bias, gate and residual, and stores.
#pragma once

#include <kernels/gemm/gemm_input.cuh>

namespace everkernel::detail {

/// The warps' sums for one strip and 8 rows. There are two, used in turn, so that each use needs only one barrier.
struct WarpSums {
  float4 fragments[2][kGemmWarps][32];
};

/// Releasing a stage waits for the warp's loads and stores. So the residual of a batch of strips is fetched before it,
/// and results are stored after it. A thread looks after one output of a strip: for one of 8 rows, and then a batch is
/// a group; or, with a single row, for one strip of a longer batch.
template <class Output, bool kFolded, int kGroup, int kRowTiles, bool kBias, bool kGated, bool kResidual>
class OutputStage {
 public:
  template <class Arguments>
  __device__ OutputStage(const Arguments& arguments, int rows, int first, int end, std::uint32_t thread,
                         WarpSums& shared)
      : output_(arguments.output),
        residual_(arguments.residual),
        bias_(arguments.bias.data()),
        outputs_(arguments.outputs),
        rows_(rows),
        end_(end),
        thread_(thread),
        shared_(shared) {
    begin_batch(first);
  }

  /// `strip` is number `member` of its group.
  __device__ void finish(int strip, int member, int row_tile, const float (&sums)[4], StreamingTile& tile) {
    float4 fragment{sums[0], sums[1], sums[2], sums[3]};
    if constexpr (kFolded) {
      fragment.x = sum_across_lanes<1, 2>(sums[0] + sums[1]);
      fragment.z = sum_across_lanes<1, 2>(sums[2] + sums[3]);
    }
    turn_ ^= 1;
    shared_.fragments[turn_][thread_ / 32][thread_ % 32] = fragment;
    tile.sync();
    const int slot = member * kRowTiles + row_tile;
    if (strip_of(slot) != strip || !is_live(slot)) return;

    float value = total(within());
    if constexpr (kBias) value += bias_[column_of(slot)];
    if constexpr (kGated) {
      const float up = total(within() + 8) + (kBias ? bias_[outputs_ + column_of(slot)] : 0);
      value = __fdividef(value, 1 + __expf(-value)) * up;
    }
    if constexpr (kResidual) value += values_[slot];
    if constexpr (kFolded) {
      values_[slot] = value;
    } else {
      output_.store(index_of(slot), value);
    }
  }

  /// All strips before `next` are finished.
  __device__ void advance_to(int next) {
    if (next < min(first_ + kBatch, end_)) return;
    if (kFolded && is_live(0)) output_.store(index_of(0), values_[0]);
    if (next < end_) begin_batch(next);
  }

 private:
  static constexpr int kWidth = kGated ? 8 : kBlockSide;
  static constexpr int kBatch = kFolded ? kStreamingThreads / kWidth : kGroup;
  static constexpr int kSlots = kGroup * kRowTiles;

  __device__ int within() const { return thread_ % kWidth; }
  __device__ int row_in_tile() const { return kFolded ? 0 : thread_ / kWidth; }
  __device__ int row_of(int slot) const { return slot % kRowTiles * 8 + row_in_tile(); }
  __device__ int strip_of(int slot) const { return first_ + (kFolded ? thread_ / kWidth : slot / kRowTiles); }
  __device__ int column_of(int slot) const { return strip_of(slot) * kWidth + within(); }
  __device__ int index_of(int slot) const { return row_of(slot) * outputs_ + column_of(slot); }

  __device__ bool is_live(int slot) const {
    return row_in_tile() < 8 && row_of(slot) < rows_ && strip_of(slot) < end_ && column_of(slot) < outputs_;
  }

  __device__ void begin_batch(int first) {
    first_ = first;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot)
      values_[slot] = kResidual && is_live(slot) ? residual_.load(index_of(slot)) : 0;
  }

  __device__ float total(int strip_row) const {
    const int lane = strip_row % 8 * 4 + row_in_tile() / 2, element = strip_row / 8 * 2 + row_in_tile() % 2;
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
  int end_;
  std::uint32_t thread_;
  WarpSums& shared_;
  int first_;  // Of the batch.
  int turn_ = 0;
  float values_[kSlots];
};

}  // namespace everkernel::detail
