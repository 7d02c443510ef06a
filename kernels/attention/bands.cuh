// Cuts many rows into the bands that the prefill works on, and lists those with the longest context first.
#pragma once

#include <kernels/attention/variant.cuh>

namespace everkernel::detail {

/// A counting sort, by one tile. The order within a bucket varies from run to run, but no result depends on it.
template <int kBandRows>
class BandList {
  static constexpr int kBuckets = kStreamingThreads;

 public:
  struct Shared {
    std::uint32_t breaks[(kMaxAttentionRows + kStreamingThreads) / 32];  // Rows that start a band or are unused.
    int counts[kBuckets];
  };

  static __device__ void write(const AttentionOperands& operands, StreamingTile& tile, Shared& shared) {
    const int rows = operands.rows.size(), lane = tile.thread % 32;
    shared.counts[tile.thread] = 0;
    tile.sync();
#pragma unroll 2
    for (int index = tile.thread; index - lane <= rows; index += kStreamingThreads) {
      const int at = min(index, rows - 1);
      const AttentionRow row = operands.rows[at], before = operands.rows[max(at - 1, 0)];
      const bool breaks = index >= rows || index % kBandRows == 0 || !continues(before, row);
      shared.breaks[index / 32] = __ballot_sync(kAllLanes, breaks);
      if (breaks && index < rows && row.position >= 0) atomicAdd(&shared.counts[bucket(row, operands.window)], 1);
    }
    tile.sync();
    if (tile.thread < 32) start_buckets(operands, lane, shared);
    tile.sync();

    Band* bands = reinterpret_cast<Band*>(operands.scratch.as<Byte>() + ScratchLayout::kBands);
#pragma unroll 1
    for (int index = tile.thread; index < rows; index += kStreamingThreads) {
      if ((shared.breaks[index / 32] >> lane & 1) == 0) continue;
      const AttentionRow row = operands.rows[index];
      if (row.position < 0) continue;
      bands[atomicAdd(&shared.counts[bucket(row, operands.window)], 1)] = {index, next_break(index + 1, shared) - index,
                                                                           row};
    }
  }

 private:
  /// Sixteen to each doubling of the context.
  static __device__ int bucket(AttentionRow row, int window) {
    const float tokens = static_cast<float>(min(row.position, window) + 16);
    return max(0, kBuckets - 1 - ((__float_as_int(tokens) - __float_as_int(16)) >> 19));
  }

  /// One warp turns the counts into each bucket's first place.
  static __device__ void start_buckets(const AttentionOperands& operands, int lane, Shared& shared) {
    constexpr int kEach = kBuckets / 32;
    int counts[kEach], own = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) own += counts[i] = shared.counts[lane * kEach + i];
    int place = sum_up_to_lane(own, lane) - own;
#pragma unroll
    for (int i = 0; i < kEach; ++i) shared.counts[lane * kEach + i] = place, place += counts[i];
    if (lane == 31) operands.scratch.as<int>()[ScratchLayout::kBandCount / 4] = place;
  }

  static __device__ int next_break(unsigned from, const Shared& shared) {
    for (;; from = from / 32 * 32 + 32) {
      if (const std::uint32_t bits = shared.breaks[from / 32] >> from % 32) return from + __ffs(bits) - 1;
    }
  }
};

}  // namespace everkernel::detail
