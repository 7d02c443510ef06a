// Reduce, scan and sort over the threads of one tile, with one value for each.
#pragma once

#include <everkernel/streaming.cuh>

#include <kernels/sampling/key.hpp>

namespace everkernel::detail::sampling {

/// What a pass over tokens finds: a greatest key, and a count or a mass.
struct alignas(16) Tally {
  Key best = 0;
  std::uint64_t sum = 0;

  __device__ void add(Tally other) {
    best = greater(best, other.best);
    sum += other.sum;
  }
};

/// All threads call each function together. Each ends with a barrier, so the next may reuse the shared memory.
class Block {
 public:
  static constexpr int kThreads = kStreamingThreads;
  static constexpr int kWarps = kThreads / 32;

  struct Shared {
    alignas(16) std::uint64_t pairs[kThreads][2];
    alignas(16) Key unsorted[kThreads];
    Key sorted[kThreads];
  };

  struct Sums {
    std::uint64_t before;
    std::uint64_t total;
  };

  __device__ Block(StreamingTile& tile, Shared& shared) : tile_(tile), shared_(shared) {}

  __device__ std::uint32_t thread() const { return tile_.thread; }

  __device__ void sync() { tile_.sync(); }

  /// Thread t below `classes`, a power of two, gets the total of all threads that equal t modulo `classes`.
  __device__ Tally reduce_by_class(Tally mine, std::uint32_t classes) {
    store(classes == 1 ? reduce_warp(mine) : reduce_warp_by_class(mine, classes));
    tile_.sync();
    if (thread() < classes) {
      const std::uint32_t step = max(classes, 32U);
      mine = {};
#pragma unroll
      for (std::uint32_t i = 0; i < kWarps; ++i) {
        const Tally other = load((thread() + i * step) % kThreads);
        mine.add(i * step < kThreads ? other : Tally{});
      }
    }
    tile_.sync();
    return mine;
  }

  /// Every thread gets the total of the first `kUsed` threads.
  template <int kUsed = kThreads>
  __device__ Tally reduce(Tally mine) {
    store(reduce_warp(mine));
    tile_.sync();
    Tally total;
#pragma unroll
    for (int first = 0; first < kUsed; first += 32) total.add(load(first));
    tile_.sync();
    return total;
  }

  __device__ Sums scan(std::uint64_t mine) {
    std::uint64_t through = mine;
#pragma unroll 1
    for (std::uint32_t distance = 1; distance < 32; distance *= 2) {
      const std::uint64_t earlier = __shfl_up_sync(~0U, through, distance);
      if (thread() % 32 >= distance) through += earlier;
    }
    store({.sum = through});
    tile_.sync();
    Sums sums{through - mine, 0};
#pragma unroll
    for (std::uint32_t last = 31; last < kThreads; last += 32) {
      sums.total += load(last).sum;
      if (last < thread()) sums.before += load(last).sum;
    }
    tile_.sync();
    return sums;
  }

  /// Sorts the keys of the first `count` threads, where the others give 0. Read them with `sorted`.
  __device__ void sort(Key mine, std::uint32_t count) {
    shared_.unsorted[thread()] = mine;
    tile_.sync();
    shared_.sorted[thread()] = 0;
    std::uint32_t rank = 0;
    if (mine != 0) {
#pragma unroll 1
      for (std::uint32_t first = 0; first < count; first += 16) {
#pragma unroll
        for (int i = 0; i < 16; ++i) rank += shared_.unsorted[first + i] > mine ? 1 : 0;
      }
    }
    tile_.sync();
    if (mine != 0) shared_.sorted[rank] = mine;
    tile_.sync();
  }

  /// The key of that rank in the last sort, from the greatest; 0 after the last.
  __device__ Key sorted(std::uint32_t rank) const { return shared_.sorted[rank]; }

 private:
  /// The hardware reduces 32 bits at a time.
  static __device__ Tally reduce_warp(Tally mine) {
    const auto score = static_cast<std::uint32_t>(mine.best >> kTokenBits);
    const std::uint32_t best_score = __reduce_max_sync(~0U, score);
    const auto token = static_cast<std::uint32_t>(score == best_score ? mine.best & kTokenMask : 0);
    Tally total{.best = Key{best_score} << kTokenBits | __reduce_max_sync(~0U, token)};
#pragma unroll
    for (int shift = 0; shift < 64; shift += 24) {
      total.sum += std::uint64_t{__reduce_add_sync(~0U, static_cast<std::uint32_t>(mine.sum >> shift) & 0xFFFFFFU)}
                   << shift;
    }
    return total;
  }

  static __device__ Tally reduce_warp_by_class(Tally mine, std::uint32_t classes) {
#pragma unroll 1
    for (std::uint32_t distance = 16; distance >= classes; distance /= 2) {
      mine.add({__shfl_xor_sync(~0U, mine.best, distance), __shfl_xor_sync(~0U, mine.sum, distance)});
    }
    return mine;
  }

  __device__ void store(Tally mine) {
    shared_.pairs[thread()][0] = mine.best;
    shared_.pairs[thread()][1] = mine.sum;
  }

  __device__ Tally load(std::uint32_t owner) const { return {shared_.pairs[owner][0], shared_.pairs[owner][1]}; }

  StreamingTile& tile_;
  Shared& shared_;
};

}  // namespace everkernel::detail::sampling
