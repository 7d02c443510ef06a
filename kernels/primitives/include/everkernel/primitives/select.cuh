// The sweep's pass for select, partition, unique and run lengths.
#pragma once

#include <everkernel/primitives/sweep.cuh>

namespace everkernel::detail::primitives {

/// How many items were picked, and for run lengths where the last of them is.
template <bool kWithLast>
struct Tally {
  U64 picked;
  __device__ __forceinline__ Tally operator+(const Tally& later) const { return {picked + later.picked}; }
};

template <>
struct Tally<true> {
  U64 picked;
  U64 last;
  __device__ __forceinline__ Tally operator+(const Tally& later) const {
    return {picked + later.picked, later.picked > 0 ? later.last : last};
  }
};

/// Copies from[places[i]] to the output's item `at + i`, for each i below `count` that has room.
template <int kThreads, class Item>
__device__ __forceinline__ void gather(const Item* from, const unsigned short* places, U32 count, ItemOutput<Item> to,
                                       U64 at) {
  const U32 fit = least<U64>(count, to.size - least(at, to.size));
  in_batches<Item, ceil_div<U32>(6, ceil_div<U32>(sizeof(Item), 4))>(
      fit, Threads{thread_index(), kThreads}, [&](U32 i) { return from[places[i]]; },
      [&](U32 i, const Item& item) { to.data[at + i] = item; });
}

template <Pick kPick, class T, class Item, class Test>
struct SelectPass {
  using Sum = Tally<kPick == Pick::kRuns>;
  using Staged = unsigned short;
  static constexpr bool kLooksBack = kPick == Pick::kHeads || kPick == Pick::kRuns;

  Test test;
  Picked<Item> picked;
  ItemOutput<Item> rejected = {};
  const Item* flagged = nullptr;
  IntegerOutput lengths = {};
  U64 count = 0;  ///< For the last run's length.
  Sum identity = {};
  Plus op = {};

  // The test sees each item once, and the note keeps its answers.
  template <class Tile>
  __device__ __forceinline__ Sum sum(const Tile& tile, U64& note) {
    if constexpr (kLooksBack) {
      bool has_previous = tile.first + tile.begin > 0;
      T previous = *(tile.items + tile.begin - 1);
      note = tile.test_each([&](const T& item) {
        const bool is_head = !has_previous || !test(previous, item);
        has_previous = true;
        previous = item;
        return is_head;
      });
    } else {
      note = tile.test_each([&](const T& item) { return static_cast<bool>(test(item)); });
    }
    Sum mine{};
    mine.picked = __popcll(note);
    if constexpr (kPick == Pick::kRuns) mine.last = tile.first + tile.begin + 63 - __clzll(note);
    return mine;
  }

  // The threads list the places of the tile's picked items, then those of the others, and then share out the list.
  template <class Tile>
  __device__ __forceinline__ void write(const Tile& tile, Staged* places, const TileSums<Sum>& sums) {
    const U32 here = sums.tile.picked;
    const U32 next = sums.before_thread.picked;
    list(sums.note, tile.begin, places + next);
    if (rejected.size > 0 && tile.mine > 0) {
      list(~sums.note & ~U64{0} >> (64 - tile.mine), tile.begin, places + here + (tile.begin - next));
    }
    __syncthreads();

    const U64 before = sums.before_tile.picked;
    const Item* from = nullptr;
    if constexpr (kPick == Pick::kFlagged) {
      from = flagged + tile.first;
    } else {
      from = tile.items;
    }
    gather<Tile::kThreads>(from, places, here, picked.items, before);
    if constexpr (!kLooksBack)
      gather<Tile::kThreads>(from, places + here, tile.size - here, rejected, tile.first - before);

    if (picked.positions.size == 0 && kPick != Pick::kRuns) return;
#pragma unroll 2
    for (U32 i = thread_index(); i < here; i += Tile::kThreads) {
      const U64 position = tile.first + places[i];
      picked.positions.set(before + i, position);
      if constexpr (kPick == Pick::kRuns) {
        // A head ends the run before it.
        const U64 start = i > 0 ? tile.first + places[i - 1] : sums.before_tile.last;
        if (position > 0) lengths.set(before + i - 1, position - start);
      }
    }
  }

  __device__ __forceinline__ void finish(const Sum& all) const {
    picked.found.set(0, all.picked);
    if constexpr (kPick == Pick::kRuns) {
      if (all.picked > 0) lengths.set(all.picked - 1, count - all.last);
    }
  }

  /// Writes `begin` plus the number of each bit that is set.
  static __device__ __forceinline__ void list(U64 bits, U32 begin, Staged* to) {
#pragma unroll 1
    for (; bits != 0; bits >>= 8, begin += 8) {
#pragma unroll
      for (U32 k = 0; k < 8; ++k) {
        if ((static_cast<U32>(bits) >> k & 1) != 0) *to++ = begin + k;
      }
    }
  }
};

}  // namespace everkernel::detail::primitives
