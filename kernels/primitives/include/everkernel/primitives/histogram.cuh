// Each block counts in shared memory, and then adds its counts to the grid's. Integers add up alike in any order.
#pragma once

#include <cooperative_groups.h>

#include <everkernel/primitives/arguments.hpp>
#include <everkernel/primitives/stream.cuh>

namespace everkernel::detail::primitives {

// Relaxed order will do: a grid barrier precedes the first addition, and none is read before the next.
__device__ __forceinline__ void add_count(const IntegerOutput& counts, U64 bin, U32 more) {
  if (counts.wide) {
    atomicAdd(static_cast<U64*>(counts.data) + bin, U64{more});
  } else {
    atomicAdd(static_cast<U32*>(counts.data) + bin, more);
  }
}

template <int kThreads>
__device__ __forceinline__ void clear_counts(const IntegerOutput& counts) {
  fill(static_cast<U32*>(counts.data), counts.size * (counts.wide ? 2 : 1), 0U,
       threads_of<kThreads>(blockIdx.x, gridDim.x));
}

/// Adds to `counts`. If the blocks have `just_cleared` them, it passes a grid barrier first, as late as it can.
template <int kThreads, int kSharedBytes, class T, class BinOf>
__device__ __forceinline__ void add_counts(void* memory, const T* items, U64 count, const IntegerOutput& counts,
                                           BinOf bin_of, bool just_cleared) {
  constexpr U32 kWords = kSharedBytes / sizeof(U32);
  constexpr U32 kMostCopiedWords = least(kWords, 16U * 1024);
  constexpr U64 kMostAtOnce = 1U << 31;  // A block's counters have 32 bits.
  auto* words = static_cast<U32*>(memory);
  const U32 thread = thread_index();

  // Bins that do not fit are counted in global memory. Few bins get copies, up to one for each lane: words[bin][copy].
  const U32 shared_bins = least<U64>(counts.size, kWords);
  U32 copies = 32;
  while (copies > 1 && shared_bins * copies > kMostCopiedWords) copies /= 2;
  const U32 copy = thread & (copies - 1);
  if (just_cleared && (counts.size > kWords || count == 0)) {
    cooperative_groups::this_grid().sync();
    just_cleared = false;
  }

#pragma unroll 1
  for (U64 first = 0; first < count; first += kMostAtOnce) {
    fill(words, shared_bins * copies, 0U, Threads{thread, kThreads});
    __syncthreads();
    const Threads threads = threads_of<kThreads>(blockIdx.x, gridDim.x);
    for_each_item(items + first, least(count - first, kMostAtOnce), threads, [&](const T& item) {
      const U64 bin = static_cast<long long>(bin_of(item));
      if (bin < shared_bins) {
        atomicAdd(words + (static_cast<U32>(bin) * copies + copy), 1U);
      } else if (bin < counts.size) {
        add_count(counts, bin, 1);
      }
    });
    if (just_cleared) cooperative_groups::this_grid().sync();
    just_cleared = false;
    __syncthreads();
#pragma unroll 1
    for (U32 bin = thread; bin < shared_bins; bin += kThreads) {
      U32 sum = 0;
#pragma unroll 4
      for (U32 i = 0; i < copies; ++i) sum += words[bin * copies + ((bin + i) & (copies - 1))];
      if (sum > 0) add_count(counts, bin, sum);
    }
    __syncthreads();
  }
}

}  // namespace everkernel::detail::primitives
