// How the splits of one of the wide GEMM's items add up their sums, through the scratch.
#pragma once

#include <device/protocol/atomics.hpp>
#include <kernels/gemm/wide_plan.cuh>

namespace everkernel::detail {

/// A lane's share of the tallest item.
inline constexpr int kMostSums = kMostHeight / 2;

/// Split s finishes patch s of the item, and every so many after it.
class WideSplits {
 public:
  /// `slot` counts the split items.
  __device__ WideSplits(void* scratch, const WideItem& item, std::uint32_t slot, int height, std::uint32_t thread)
      : counter_(static_cast<std::uint32_t*>(scratch)[8 * (slot - item.split)]),
        stride_(height / 8 * kStreamingThreads),
        partials_(reinterpret_cast<float4*>(static_cast<char*>(scratch) + kSplitCounterBytes) +
                  ((slot - item.split) * stride_ + thread)),
        item_(item),
        thread_(thread) {}

  /// Stores this split's sums, and waits until all have.
  __device__ void share(const float (&sums)[kMostSums]) const {
    float4* mine = partials_ + item_.split * stride_;
#pragma unroll
    for (int patch = 0; patch < kMostSums / 4; ++patch) {
      const float* four = &sums[4 * patch];
      if (patch % 8 == 0 && 8 * patch >= item_.rows) break;
      mine[patch * kStreamingThreads] = {four[0], four[1], four[2], four[3]};
    }
    sync_compute_warps();
    if (thread_ == 0) {
      // Together they add 8, however many they are, so the counter never needs a reset.
      const std::uint32_t weight = item_.split == 0 ? 9 - item_.splits : 1;
      const std::uint32_t count = fetch_add(counter_, weight) + weight, target = (count + 7) / 8 * 8;
      if (count != target) spin_until([&] { return reached(load_acquire(counter_), target); }, Stall::peers);
    }
    sync_compute_warps();
  }

  /// The totals of this split's patches, from its `first` on.
  template <int kCount>
  __device__ void add_up(float4 (&patches)[kCount], int first) const {
    constexpr int kAtOnce = 4;
    const int splits = item_.splits;
#pragma unroll
    for (int i = 0; i < kCount; ++i) patches[i] = {};
#pragma unroll 1
    for (int from = 0; from < splits; from += kAtOnce) {
      float4 parts[kAtOnce * kCount];
#pragma unroll
      for (int i = 0; i < kAtOnce * kCount; ++i) {
        const int split = from + i / kCount, patch = item_.split + (first + i % kCount) * splits;
        const bool exists = split < splits && 8 * patch < item_.rows;
        parts[i] = exists ? partials_[split * stride_ + patch * kStreamingThreads] : float4{};
      }
#pragma unroll
      for (int i = 0; i < 4 * kAtOnce * kCount; ++i) (&patches[i / 4 % kCount].x)[i % 4] += (&parts[i / 4].x)[i % 4];
    }
  }

 private:
  std::uint32_t& counter_;
  int stride_;
  float4* partials_;
  const WideItem& item_;
  std::uint32_t thread_;
};

}  // namespace everkernel::detail
