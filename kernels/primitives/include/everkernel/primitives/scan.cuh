// The sweep's pass for running sums.
#pragma once

#include <everkernel/primitives/sweep.cuh>

namespace everkernel::detail::primitives {

template <class T, class Result, class Op>
struct ScanPass {
  using Sum = Result;
  using Staged = Result;
  static constexpr bool kLooksBack = false;

  Sum identity;
  Op op;
  bool inclusive;
  Sum* output;
  Sum* total;

  template <class Tile>
  __device__ __forceinline__ Sum sum(const Tile& tile, U64& /*note*/) {
    Sum mine = identity;
    tile.test_each([&](const T& item) {
      mine = op(mine, convert<Sum>(item));
      return false;
    });
    return mine;
  }

  // The sums pass through shared memory, so that a warp stores neighbours.
  template <class Tile>
  __device__ __forceinline__ void write(const Tile& tile, Sum* staged, const TileSums<Sum>& sums) {
    using Results = Group<Sum, Tile::kGroup>;
    Sum running = op(sums.before_tile, sums.before_thread);
#pragma unroll 1
    for (U32 i = 0; i < tile.mine; i += Tile::kGroup) {
      const auto group = tile.group(i);
      Results results;
#pragma unroll
      for (U32 k = 0; k < Tile::kGroup; ++k) {
        const Sum before = running;
        if (i + k < tile.mine) running = op(running, convert<Sum>(group.items[k]));
        results.items[k] = inclusive ? running : before;
      }
      *reinterpret_cast<Results*>(staged + tile.begin + i) = results;
    }
    __syncthreads();

    Sum* to = output + tile.first;
    const U32 thread = thread_index();
    U32 done = 0;
    if (is_aligned(to, alignof(Results))) {
      done = tile.size / Tile::kGroup * Tile::kGroup;
      in_batches<Results, 3>(
          done / Tile::kGroup, Threads{thread, Tile::kThreads},
          [&](U32 i) { return reinterpret_cast<const Results*>(staged)[i]; },
          [&](U32 i, const Results& results) { reinterpret_cast<Results*>(to)[i] = results; });
    }
#pragma unroll 1
    for (U32 i = done + thread; i < tile.size; i += Tile::kThreads) to[i] = staged[i];
  }

  __device__ __forceinline__ void finish(const Sum& all) const {
    if (total != nullptr) *total = all;
  }
};

}  // namespace everkernel::detail::primitives
