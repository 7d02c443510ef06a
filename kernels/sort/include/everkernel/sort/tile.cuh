// What a block does to a tile in one pass: count its digits, lay out a run for each, and stage its items in shared
// memory in that order.
#pragma once

#include <everkernel/sort/readers.cuh>

namespace everkernel::detail::sort {

// Counts and stages a warp's items, by one digit.
template <class C>
class Ranker {
 public:
  using Digit = typename C::Digit;

  __device__ __forceinline__ Ranker(typename C::Shared& shared, Digit digit)
      : staged_(shared.staged),
        counters_(shared.counters[warp_index()]),
        lanes_so_far_((2U << lane_index()) - 1),
        digit_(digit) {}

  template <int kSize>
  __device__ __forceinline__ void count(const typename C::Word* keys) const {
#pragma unroll
    for (int i = 0; i < kSize; ++i) atomicAdd(reinterpret_cast<U32*>(counters_ + digit_(keys[i])), 1);
  }

  // `items` is a multiple of kBatch. Little else is going on, so many batches are loaded at once. With kKeep,
  // item i's key is left at keep[i * kThreads].
  template <int kBatch, bool kKeep = false, class Reader>
  __device__ __forceinline__ void count_tile(Reader reader, int items, typename C::Key* keep = nullptr) const {
    constexpr int kSize = C::kLoadsInFlight / kBatch * kBatch;
    const U32 lane = lane_index();
#pragma unroll
    for (int i = 0; i < kDigits / 4; i += kLanes) reinterpret_cast<uint4*>(counters_)[i + lane] = uint4{};
    __syncwarp();
#pragma unroll 1
    for (; items > 0; items -= kSize) {
      Batch<C, kSize> loaded;
      reader.read_keys(loaded);
#pragma unroll
      for (int i = 0; i < kSize; i += kBatch) {
        if (i >= items) break;
        count<kBatch>(loaded.keys + i);
        if constexpr (kKeep) {
#pragma unroll
          for (int j = i; j < i + kBatch; ++j) keep[j * C::kThreads] = loaded.keys[j];
        }
      }
      keep += kSize * C::kThreads;
    }
  }

  // Stages kSize items from `first` on. Of the lanes that share a digit, the last moves the counter on for all.
  template <int kSize, class Items>
  __device__ __forceinline__ void stage(const Items& batch, int first = 0) const {
    U32 digits[kSize];
    U32 peers[kSize];
    U32 positions[kSize];
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      digits[i] = digit_(batch.keys[first + i]);
      peers[i] = lanes_with_digit(digits[i]);
    }
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      __syncwarp();
      const U32 end = counters_[digits[i]].position + __popc(peers[i] & lanes_so_far_);
      __syncwarp();
      const bool is_last_peer = peers[i] <= lanes_so_far_;
      if (is_last_peer) counters_[digits[i]].position = end;
      positions[i] = end - 1;
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      typename C::Item item;
      item.key = batch.keys[first + i];
      if constexpr (C::kHasValues) item.value = batch.values[first + i];
      staged_[shuffle_banks(positions[i])] = item;
    }
  }

 private:
  typename C::Item* staged_;
  Counter* counters_;
  U32 lanes_so_far_;
  Digit digit_;
};

// Publishes the counted tile's digit counts, and turns each warp's into the position of its first item with that
// digit. The tile is to be staged from `origin` on; its `padding` items have `padding_digit`. Returns where the run
// of digit threadIdx.x starts. Barriers must come before and after.
template <class C>
__device__ __forceinline__ U32 lay_out(typename C::Shared& shared, typename C::Team& team, U32 origin,
                                       U32 padding_digit, U32 padding) {
  const U32 digit = thread_index();
  U32 before[C::kWarps];
  U32 total = 0;
  if (digit < kDigits) {
#pragma unroll
    for (int warp = 0; warp < C::kWarps; ++warp) {
      before[warp] = total;
      total += shared.counters[warp][digit].count;
    }
    team.publish(digit == padding_digit ? total - padding : total);
  }
  U32 start;
  typename C::TileScan(shared.tile_scan).ExclusiveSum(total, start);
  start += origin;
  if (digit < kDigits) {
    U32 counted = 0;
#pragma unroll
    for (int warp = 0; warp < C::kWarps; ++warp) {
      if constexpr (C::kSharesSm) {
        before[warp] = counted;
        counted += shared.counters[warp][digit].count;
      }
      shared.counters[warp][digit] = {0, static_cast<unsigned short>(start + before[warp])};
    }
  }
  return start;
}

}  // namespace everkernel::detail::sort
