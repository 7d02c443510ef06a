// The skeleton of every primitive in which an item's output depends on the items before it. It reads the input once.
//
// In round r, block b has tile r * blocks + b. A block works on three rounds at once, so that it waits neither for
// memory nor for the other blocks:
//
//   step s:   load tile s + 1 into shared memory | sum tile s and post it | collect round s - 1 and write its tile
//
// A Pass says what is summed and what is written:
//
//   Sum, identity, op           what is scanned
//   Staged                      the pass has shared memory for one of these for each item of a tile
//   kLooksBack                  whether it reads the item before a thread's first
//   sum(tile, note)             a thread's Sum. It may leave 64 bits in `note`.
//   write(tile, staged, sums)   all threads of the block call it
//   finish(total)               one thread of the grid calls it
#pragma once

#include <everkernel/exchange.cuh>
#include <everkernel/primitives/stream.cuh>

namespace everkernel::detail::primitives {

/// A tile in shared memory, as one thread sees it. Each thread has a run of neighbouring items.
template <int kBlock, class T, U32 kItems>
struct StagedTile {
  static constexpr U32 kThreads = kBlock;
  static constexpr U32 kGroup = kItems;

  const T* items;
  U64 first;  ///< Its position in the input.
  U32 size;
  U32 begin;  ///< Where this thread's items begin in the tile, at a whole group.
  U32 mine;   ///< How many they are.

  /// The group that starts at this thread's i-th item. What lies beyond `mine` has no meaning.
  __device__ __forceinline__ Group<T, kGroup> group(U32 i) const {
    return *reinterpret_cast<const Group<T, kGroup>*>(items + begin + i);
  }

  /// Calls test(item) for each of this thread's items in turn, and returns a bit for each.
  template <class Test>
  __device__ __forceinline__ U64 test_each(Test test) const {
    U64 bits = 0;
#pragma unroll 1
    for (U32 i = 0; i < mine; i += kGroup) {
      const Group<T, kGroup> here = group(i);
      U32 passed = 0;
#pragma unroll
      for (U32 k = 0; k < kGroup; ++k) {
        if (i + k < mine && test(here.items[k])) passed |= 1U << k;
      }
      bits |= U64{passed} << i;
    }
    return bits;
  }
};

template <class Sum>
struct TileSums {
  Sum before_tile;
  Sum before_thread;  ///< Within the tile.
  Sum tile;
  U64 note;
};

/// Starts the block's copy into shared memory that is aligned to 16 bytes.
template <int kThreads>
__device__ __forceinline__ void stage(unsigned char* to, const unsigned char* from, U32 bytes) {
  const U32 thread = thread_index();
  U32 done = 0;
  if (is_aligned(from, 16)) {
    done = bytes / 16 * 16;
#pragma unroll 1
    for (U32 at = 16 * thread; at < done; at += 16 * kThreads) copy_async<16>(to + at, from + at);
  } else if (is_aligned(from, 4)) {
    done = bytes / 4 * 4;
#pragma unroll 1
    for (U32 at = 4 * thread; at < done; at += 4 * kThreads) copy_async<4>(to + at, from + at);
  }
  in_batches<unsigned char, 4>(
      bytes - done, Threads{thread, kThreads}, [&](U32 i) { return from[done + i]; },
      [&](U32 i, unsigned char byte) { to[done + i] = byte; });
}

template <int kThreads, int kSharedBytes, class T, class Pass>
struct SweepLayout {
  using Staged = typename Pass::Staged;
  using Scan = cub::BlockScan<typename Pass::Sum, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  using Exchange = GridExchange<kThreads, typename Pass::Sum>;
  static_assert(sizeof(T) <= kMaxItemBytes, "an item has at most 32 bytes");

  static constexpr U32 kStages = 3;
  static constexpr U32 kHalo = kMaxItemBytes;  ///< Before each tile, for the end of the one before.
  static constexpr U32 kGroup = least(kPerVector<T>, kPerVector<Staged>);

  static constexpr int kOtherBytes =
      sizeof(typename Scan::TempStorage) + sizeof(typename Exchange::Shared) + (kStages + 2) * kHalo;
  static constexpr int kFit =
      (kSharedBytes - kOtherBytes) / int(kThreads * kGroup * (kStages * sizeof(T) + sizeof(Staged)));
  static_assert(kFit > 0, "items of this size need more shared memory");

  // A note has a bit for each of a thread's items, and a place in a tile has 16 bits. With an odd number of groups for
  // each thread, a warp's reads spread over all banks.
  static constexpr U32 kAllowed = least<U32>(least<U32>(kFit, 9), 64 / kGroup);
  static constexpr U32 kMostGroups = kAllowed > 2 ? (kAllowed - 1) | 1 : kAllowed;
  static constexpr U32 kMostItems = kThreads * kGroup * kMostGroups;

  struct Shared {
    alignas(16) unsigned char stages[kStages][kHalo + kMostItems * sizeof(T)];
    alignas(16) unsigned char staged[kMostItems * sizeof(Staged)];
    typename Scan::TempStorage scan;
    typename Exchange::Shared exchange;
  };
  static_assert(sizeof(Shared) <= kSharedBytes);
};

template <int kThreads, int kSharedBytes, class T, class Pass, class Scratch>
__device__ __forceinline__ void sweep(void* memory, Scratch scratch, const T* items, U64 count, Pass pass) {
  using Layout = SweepLayout<kThreads, kSharedBytes, T, Pass>;
  using Sum = typename Pass::Sum;
  using Tile = StagedTile<kThreads, T, Layout::kGroup>;
  auto& shared = *static_cast<typename Layout::Shared*>(memory);

  // One tile needs no exchange. More are made as small as one round allows, so that all SMs load.
  const bool alone = count <= Layout::kMostItems;
  if (alone && blockIdx.x > 0) return;
  const U32 blocks = alone ? 1 : gridDim.x;
  const U32 row = blocks * kThreads * Layout::kGroup;
  const U32 groups = ceil_div<U32>(least<U64>(count, row * Layout::kMostGroups), row);
  const U32 per_thread = least(groups | 1, Layout::kMostGroups) * Layout::kGroup;
  const U32 per_tile = per_thread * kThreads;
  const U64 per_round = U64{per_tile} * blocks;

  // A round is named by the position of its first item.
  const auto tile_of = [&](U64 round, U32 stage) {
    const U64 first = least(round + blockIdx.x * per_tile, count);
    const U32 size = least<U64>(count - first, per_tile);
    const U32 begin = thread_index() * per_thread;
    const auto* staged = reinterpret_cast<const T*>(shared.stages[stage % Layout::kStages] + Layout::kHalo);
    return Tile{staged, first, size, begin, least(size - least(begin, size), per_thread)};
  };
  const auto load = [&](U64 round, U32 to) {
    const Tile tile = tile_of(round, to);
    const U32 halo = Pass::kLooksBack && tile.first > 0 && tile.size > 0 ? Layout::kHalo : 0;
    stage<kThreads>(shared.stages[to % Layout::kStages] + Layout::kHalo - halo,
                    reinterpret_cast<const unsigned char*>(items + tile.first) - halo, halo + tile.size * sizeof(T));
    commit_copies();
  };

  load(0, 0);
  typename Layout::Exchange exchange(shared.exchange, scratch);
  // Its polls would only delay those of the blocks that have items.
  if (blockIdx.x > 0 && blockIdx.x * per_tile >= count) return exchange.post(pass.identity);
  Sum total = pass.identity;
  TileSums<Sum> summed{total, total, total, 0};
  U32 stage = 0;
#pragma unroll 1
  for (U64 round = 0; round < count + per_round; round += per_round) {
    TileSums<Sum> written = summed;
    if (round < count) {
      if (round > 0) exchange.prefetch();
      load(round + per_round, stage + 1);
      await_all_but_last_batch();
      __syncthreads();
      const Sum mine = pass.sum(tile_of(round, stage), summed.note);
      typename Layout::Scan(shared.scan).ExclusiveScan(mine, summed.before_thread, pass.identity, pass.op, summed.tile);
      if (!alone) exchange.post(summed.tile);
    }
    if (round > 0) {
      typename Layout::Exchange::Sums sums{pass.identity, written.tile};
      if (!alone) sums = exchange.collect(pass.identity, pass.op);
      written.before_tile = pass.op(total, sums.before);
      total = pass.op(total, sums.total);
      pass.write(tile_of(round - per_round, stage + 2), reinterpret_cast<typename Pass::Staged*>(shared.staged),
                 written);
      __syncthreads();  // before the next load overwrites that tile
    }
    stage = (stage + 1) % Layout::kStages;
  }
  if (blockIdx.x == 0 && thread_index() == 0) pass.finish(total);
}

}  // namespace everkernel::detail::primitives
