// Merges running attentions: those of a tile's warps, then those of a row's splits. The order is fixed, whoever does
// it.
#pragma once

#include <everkernel/streaming.cuh>

#include <device/protocol/atomics.hpp>
#include <kernels/attention/softmax.cuh>
#include <kernels/common/activations.cuh>

namespace everkernel::detail {

template <class T, int kHeads, int kKvHeads, int kHeadDim>
class AttentionMerge {
  static constexpr int kWarps = kStreamingThreads / 32;
  static constexpr int kBlocks = CacheLayout{kHeads, kKvHeads, kHeadDim}.blocks();
  static constexpr int kHeld = CacheLayout{kHeads, kKvHeads, kHeadDim}.bundle_heads();
  static constexpr int kPartialFloats = CacheLayout{kHeads, kKvHeads, kHeadDim}.partial_floats();

  // Dimensions pass through shared memory a few blocks at a time, one value to a thread.
  static constexpr int kPassBlocks = smaller(kBlocks, kStreamingThreads / (kHeld * kBlockSide));
  static constexpr int kPassDims = kPassBlocks * kBlockSide;

 public:
  struct Shared {
    float output[kWarps][kHeld][kPassDims + 4];
    float2 peak_and_weight[kWarps][kHeld];
    bool is_last;
  };

  template <class Item>
  static __device__ void finish(const AttentionArguments& arguments, const Item& item,
                                const RunningAttention<T, kBlocks>& running, StreamingTile& tile, Shared& shared) {
    const Activations<T> output(arguments.output);
    const int first_output = (item.row * kHeads + item.first_head()) * kHeadDim;
    float* partials = arguments.scratch.as<float>() + kMaxSplitItems + item.unit * kPartialFloats;
    constexpr int kSplitStride = Item::kUnits * kPartialFloats;

    merge_warps(running, item.heads(), tile, shared, [&](int head, int dimension, float value, float log_weight) {
      if (item.splits == 1) return output.store(first_output + head * kHeadDim + dimension, value);
      float* mine = partials + item.split * kSplitStride + head * (kHeadDim + 1);
      mine[dimension] = value;
      if (dimension == 0) mine[kHeadDim] = log_weight;
    });
    if (item.splits == 1 || !is_last(arguments.scratch.as<std::uint32_t>()[item.unit], item.splits, tile, shared))
      return;

#pragma unroll 1
    for (int at = tile.thread; at < item.heads() * kHeadDim; at += kStreamingThreads) {
      const float* first = partials + at / kHeadDim * (kHeadDim + 1);
      constexpr int kMost = larger(1, smaller(kMaxSplits, kMaxSplitItems / Item::kUnits));
      float values[kMost];
      float2 weights[kMost];
#pragma unroll
      for (int split = 0; split < kMost; ++split) {
        values[split] = split < item.splits ? first[split * kSplitStride + at % kHeadDim] : 0;
        weights[split] = {split < item.splits ? first[split * kSplitStride + kHeadDim] : minus_infinity(), 1};
      }
      output.store(first_output + at, blend(values, weights).x);
    }
  }

 private:
  /// The mean of some parts, and the log of their weight. A part has a sum, a peak and a weight under that peak.
  template <int kParts>
  static __device__ float2 blend(const float (&sums)[kParts], const float2 (&peak_and_weight)[kParts]) {
    float peak = minus_infinity(), sum = 0, weight = 0;
#pragma unroll
    for (int i = 0; i < kParts; ++i) peak = fmaxf(peak, peak_and_weight[i].x);
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      const float factor = power_of_two(peak_and_weight[i].x - peak);
      sum += factor * sums[i];
      weight += factor * peak_and_weight[i].y;
    }
    return {__fdividef(sum, weight), peak + __log2f(weight)};
  }

  template <class Emit>
  static __device__ void merge_warps(const RunningAttention<T, kBlocks>& running, int heads, StreamingTile& tile,
                                     Shared& shared, Emit emit) {
    const int warp = tile.thread / 32, lane = tile.thread % 32;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float weight = sum_across_lanes<4, 16>(running.weight[i]);
      if (lane < 4 && 2 * lane + i < kHeld) shared.peak_and_weight[warp][2 * lane + i] = {running.peak[i], weight};
    }
#pragma unroll
    for (int first = 0; first < kBlocks; first += kPassBlocks) {
      if (first > 0) tile.sync();
#pragma unroll
      for (int i = 0; i < 4 * smaller(kPassBlocks, kBlocks - first); ++i) {
        const int head = lane % 4 * 2 + i % 2, dimension = i / 2 * 8 + lane / 4;
        if (head < kHeld) shared.output[warp][head][dimension] = running.output[first + i / 4][i % 4];
      }
      tile.sync();

      const int head = tile.thread / kPassDims, dimension = first * kBlockSide + tile.thread % kPassDims;
      if (head >= heads || dimension >= kHeadDim) continue;
      float sums[kWarps];
      float2 weights[kWarps];
#pragma unroll
      for (int i = 0; i < kWarps; ++i) {
        sums[i] = shared.output[i][head][tile.thread % kPassDims];
        weights[i] = shared.peak_and_weight[i][head];
      }
      const float2 blended = blend(sums, weights);
      emit(head, dimension, blended.x, blended.y);
    }
  }

  /// Whether all other splits have stored their partials. The last leaves the count at zero.
  static __device__ bool is_last(std::uint32_t& count, int splits, StreamingTile& tile, Shared& shared) {
    tile.sync();
    if (tile.thread == 0) {
      shared.is_last = fetch_add(count, 1U) + 1 == splits;
      if (shared.is_last) store_relaxed(count, 0U);
    }
    tile.sync();
    return shared.is_last;
  }
};

}  // namespace everkernel::detail
