// Writes the runs of a staged tile to global memory.
#pragma once

#include <everkernel/sort/readers.cuh>

namespace everkernel::detail::sort {

// Sends the staged run of digit threadIdx.x, which begins at `start`, to `position` in `to`.
template <class C>
__device__ __forceinline__ void set_destination(typename C::Shared& shared, typename C::Arrays to, U64 position,
                                                U32 start) {
  typename C::Destination destination;
  destination.address[0] = __cvta_generic_to_global(to.keys) + (position - start) * C::kKeyBytes;
  if constexpr (C::kHasValues) {
    destination.address[1] = __cvta_generic_to_global(to.values) + (position - start) * C::kValueBytes;
  }
  shared.destinations[thread_index()] = destination;
}

// kBatch items per thread on their way out. Reading and storing are apart so that other work can cover the wait for
// shared memory.
//
// A store that ends inside a 32-byte sector makes L2 write that sector twice. So warps look at overlapping windows of
// 32 items, 24 apart, and each stores the aligned groups of 8 that begin in its first 24.
template <class C, int kBatch>
class Drain {
  static constexpr int kGroup = kBatch % 3 == 0 ? 8 : 1;
  static constexpr int kOwned = kBatch % 3 == 0 ? kLanes - kGroup : kLanes;
  static constexpr int kWindows = kBatch * kLanes / kOwned;
  static constexpr int kStep = kOwned * C::kWarps;

 public:
  // The thread's position in a tile's first batch. Later batches follow at steps of kBatch * kThreads.
  static __device__ __forceinline__ U32 first_position() { return warp_index() * kOwned + lane_index(); }

  __device__ __forceinline__ Drain(const typename C::Shared& shared, U32 position, typename C::Digit digit)
      : shared_(shared), digit_(digit), position_(position) {
#pragma unroll
    for (int i = 0; i < kWindows; ++i) {
      items_[i] =
          shared.staged[kStep % kLanes == 0 ? shuffle_banks(position, i * kStep) : shuffle_banks(position + i * kStep)];
    }
    if constexpr (!C::kSharesSm) {
#pragma unroll
      for (int i = 0; i < kWindows; ++i) destinations_[i] = destination_of(i);
    }
  }

  // The tile lies between `begin` and `end`.
  __device__ __forceinline__ void store(U32 begin, U32 end) const {
    const U32 lane = threadIdx.x % kLanes;
#pragma unroll
    for (int i = 0; i < kWindows; ++i) {
      const typename C::Destination destination = C::kSharesSm ? destination_of(i) : destinations_[i];
      auto* key = global_pointer<typename C::Key>(destination.address[0], position_) + i * kStep;
      const int group_lane = lane - U32(__cvta_generic_to_global(key)) / C::kKeyBytes % kGroup;
      const bool begins_before_tile = i == 0 && group_lane < 0 && position_ == begin + lane;
      const bool is_mine = (U32(group_lane) < kOwned || begins_before_tile) && position_ + i * kStep < end;
      if (is_mine) *key = items_[i].key;
      if constexpr (C::kHasValues) {
        auto* value = global_pointer<typename C::Value>(destination.address[1], position_) + i * kStep;
        if (is_mine) *value = items_[i].value;
      }
    }
  }

 private:
  __device__ __forceinline__ typename C::Destination destination_of(int window) const {
    return shared_.destinations[digit_(items_[window].key)];
  }

  const typename C::Shared& shared_;
  typename C::Digit digit_;
  U32 position_;
  typename C::Item items_[kWindows];
  typename C::Destination destinations_[kWindows];
};

template <class C, int kBatch>
__device__ __forceinline__ void drain(const typename C::Shared& shared, U32 begin, U32 end, typename C::Digit digit) {
#pragma unroll 1
  for (U32 position = begin + Drain<C, kBatch>::first_position(); position < end; position += kBatch * C::kThreads) {
    Drain<C, kBatch>(shared, position, digit).store(begin, end);
  }
}

}  // namespace everkernel::detail::sort
