// Finds the k-th key by counting its digits, the most significant first, and then sweeps up the keys that reach it.
#pragma once

#include <everkernel/primitives/histogram.cuh>
#include <everkernel/primitives/sweep.cuh>

namespace everkernel::detail::primitives {

/// Maps a key to a number, as the sort does. The best key has the least.
template <class Key>
class KeyCodes {
  using Order = sort::KeyOrder<sizeof(Key), sort::KindOf<Key>::kKind>;

 public:
  using Code = typename Order::Word;

  __device__ __forceinline__ explicit KeyCodes(bool smallest) : order_(0, 8 * sizeof(Key), !smallest) {}

  __device__ __forceinline__ Code operator()(const Key& key) const {
    typename sort::Unsigned<sizeof(Key)>::Stored bits;
    memcpy(&bits, &key, sizeof(bits));
    return order_.code(bits);
  }

 private:
  Order order_;
};

struct Standing {
  U64 better;  ///< Keys before the threshold.
  U64 tied;    ///< Keys on it.
  __device__ __forceinline__ Standing operator+(const Standing& other) const {
    return {better + other.better, tied + other.tied};
  }
};

template <class Key>
struct TopKPass {
  using Sum = Standing;
  using Staged = unsigned char;  // Not used: few keys are picked, so each thread stores its own.
  static constexpr bool kLooksBack = false;

  KeyCodes<Key> code;
  typename KeyCodes<Key>::Code threshold;
  U64 ties;  ///< How many of the keys on the threshold are picked.
  Picked<Key> picked;
  Sum identity = {};
  Plus op = {};

  template <class Tile>
  __device__ __forceinline__ Sum sum(const Tile& tile, U64& note) const {
    U32 tied = 0;
    note = tile.test_each([&](const Key& key) {
      tied += code(key) == threshold ? 1 : 0;
      return code(key) <= threshold;
    });
    return {__popcll(note) - tied, tied};
  }

  template <class Tile>
  __device__ __forceinline__ void write(const Tile& tile, Staged* /*unused*/, const TileSums<Sum>& sums) const {
    Sum before = sums.before_tile + sums.before_thread;
#pragma unroll 1
    for (U64 bits = sums.note; bits != 0; bits &= bits - 1) {
      const U32 place = tile.begin + __ffsll(static_cast<long long>(bits)) - 1;
      const Key key = tile.items[place];
      const U64 at = before.better + least(before.tied, ties);
      if (code(key) != threshold) {
        ++before.better;
      } else if (before.tied++ >= ties) {
        continue;
      }
      if (at < picked.items.size) picked.items.data[at] = key;
      picked.positions.set(at, tile.first + place);
    }
  }

  __device__ __forceinline__ void finish(const Sum& all) const { picked.found.set(0, all.better + ties); }
};

struct Rank {
  U32 digit;
  U64 within;  ///< Among the keys with that digit.
};

/// Finds the bin of the key with this rank, which counts from 0. Every block does so for itself.
template <int kThreads, int kSharedBytes>
__device__ __forceinline__ Rank find_rank(void* memory, const U64* table, U64 rank) {
  using Scan = cub::BlockScan<U64, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  struct Shared {
    typename Scan::TempStorage scan;
    Rank found;
  };
  static_assert(sizeof(Shared) <= kSharedBytes);
  auto& shared = *static_cast<Shared*>(memory);

  constexpr U32 kBins = ceil_div<U32>(kDigitBins, kThreads);
  const U32 first = thread_index() * kBins;
  U64 counts[kBins];
  U64 mine = 0;
#pragma unroll
  for (U32 i = 0; i < kBins; ++i) {
    counts[i] = first + i < kDigitBins ? table[first + i] : 0;
    mine += counts[i];
  }
  U64 before = 0;
  Scan(shared.scan).ExclusiveSum(mine, before);
#pragma unroll
  for (U32 i = 0; i < kBins; ++i) {
    if (before <= rank && rank < before + counts[i]) shared.found = {first + i, rank - before};
    before += counts[i];
  }
  __syncthreads();
  const Rank found = shared.found;
  __syncthreads();
  return found;
}

template <int kThreads, int kSharedBytes, class Key>
__device__ __forceinline__ void top_k(void* memory, void* scratch, const Key* keys, U64 count, U64 k, bool smallest,
                                      const Picked<Key>& picked) {
  using Code = typename KeyCodes<Key>::Code;
  if (count == 0 || k == 0) {
    if (blockIdx.x == 0 && thread_index() == 0) picked.found.set(0, 0);
    return;
  }
  constexpr U32 kKeyBits = 8 * sizeof(Key);
  const KeyCodes<Key> code(smallest);
  U64* table = aligned_scratch<U64>(scratch);
  void* after_tables = table + kDigitTableBytes / sizeof(U64);
  clear_counts<kThreads>({table, ceil_div(kKeyBits, kDigitBits) * kDigitBins});

  U64 rank = least(k, count) - 1;
  Code threshold = 0;
  Code known = 0;  // The bits of the threshold that have been found.
#pragma unroll 1
  for (U32 left = kKeyBits; left > 0; table += kDigitBins) {
    const bool is_first = left == kKeyBits;
    left -= least(left, kDigitBits);
    const auto bin_of = [&](const Key& key) {
      const Code rest = code(key) ^ threshold;
      return (rest & known) == 0 ? static_cast<int>(rest >> left & (kDigitBins - 1)) : -1;
    };
    add_counts<kThreads, kSharedBytes>(memory, keys, count, {table, kDigitBins}, bin_of, is_first);
    cooperative_groups::this_grid().sync();
    const Rank found = find_rank<kThreads, kSharedBytes>(memory, table, rank);
    threshold |= Code{found.digit} << left;
    known = ~Code{0} << left;
    rank = found.within;
  }
  sweep<kThreads, kSharedBytes>(memory, after_tables, keys, count, TopKPass<Key>{code, threshold, rank + 1, picked});
}

}  // namespace everkernel::detail::primitives
