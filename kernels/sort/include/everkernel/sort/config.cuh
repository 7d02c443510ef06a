// The sizes that follow from a sort's types, thread count and shared-memory budget.
#pragma once

#include <cub/block/block_scan.cuh>

#include <everkernel/sort/segment_list.cuh>
#include <everkernel/sort/team.cuh>

namespace everkernel::detail::sort {

template <int kKeyBytes, int kValueBytes>
struct alignas(2 * (kKeyBytes > kValueBytes ? kKeyBytes : kValueBytes)) Item {
  typename Unsigned<kKeyBytes>::Stored key;
  typename Unsigned<kValueBytes>::Stored value;
};

template <int kKeyBytes>
struct Item<kKeyBytes, 0> {
  typename Unsigned<kKeyBytes>::Stored key;
};

// One warp's state for one digit. It shares a word so that an atomic increment of the word counts.
struct alignas(4) Counter {
  unsigned short count;     // in the tile being counted
  unsigned short position;  // of the next item in the tile being staged
};

template <int kBlockThreads, int kKeySize, KeyKind kKind, int kValueSize, int kSharedBudget, int kBlocksOnSm = 1>
struct Config {
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kWarps = kThreads / kLanes;
  static constexpr int kKeyBytes = kKeySize;
  static constexpr int kValueBytes = kValueSize;
  static constexpr bool kHasValues = kValueBytes > 0;
  static_assert(kThreads >= kDigits && kThreads <= 1024 && kThreads % kLanes == 0,
                "the sort needs 256 to 1024 threads per block, in whole warps");
  static_assert(kValueBytes == 0 || kValueBytes == 4 || kValueBytes == 8, "a value has 4 or 8 bytes");

  using Order = KeyOrder<kKeyBytes, kKind>;
  using Digit = typename Order::Digit;
  using Word = typename Order::Word;
  using Key = typename Unsigned<kKeyBytes>::Stored;
  using Value = typename Unsigned<kValueBytes>::Stored;
  using Item = sort::Item<kKeyBytes, kValueBytes>;
  using Team = sort::Team<kKeyBytes>;
  using TileScan = cub::BlockScan<U32, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  using RangeScan = cub::BlockScan<U64, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

  // Keys and their values in global memory. Without `values`, a key's value is its position.
  struct Arrays {
    Key* keys;
    Value* values;
  };

  // What the block is doing. In registers, this and all that the compiler derives from it ahead of time would spill.
  struct Job {
    Arrays in;  // only read
    Arrays out;
    Arrays spare;
    Order order;
    Segments segments;
    U64 last_segment;
    Membership<kKeyBytes> member;
    U64 begin;  // of the range being sorted
    U64 end;
  };

  // Where position 0 of the staged tile would go if it had a certain digit.
  struct alignas(kHasValues ? 16 : 8) Destination {
    U64 address[kHasValues ? 2 : 1];
  };

  struct Tables {
    Job job;
    alignas(16) Counter counters[kWarps][kDigits];
    Destination destinations[kDigits];
    typename TileScan::TempStorage tile_scan;
    typename RangeScan::TempStorage range_scan;
  };
  static constexpr int kFreeBytes = kSharedBudget - int(sizeof(Tables));

  // Items per thread that the staging area holds: in all, and in each streamed tile.
  static constexpr int kFitting = least<int>(kFreeBytes / int(sizeof(Item)) - kLanes, Team::kMaxCount) / kThreads;
  static constexpr int kStreamable = kFitting * sizeof(Item) / (2 * sizeof(Item) + sizeof(Key));
  static_assert(kStreamable >= 1, "the shared-memory budget is too small for these types and this many threads");

  // A thread works on a batch of items at once, to hide latency. A tile that is alone in the staging area is
  // `held`; one that shares it with the tile before and with the keys of the tile after is `streamed`.
  static constexpr bool kFewRegisters = kBlocksOnSm * kThreads > 512;
  // Another block then covers this one's waits, so it saves registers: it reads late, and some things twice.
  static constexpr bool kSharesSm = kBlocksOnSm > 1;
  static constexpr int kLoadsInFlight = kFewRegisters ? 4 : 96 / sizeof(Word);
  static constexpr int kHeldBatch = least(3, kFitting / 2);
  static constexpr int kHeldBatchesAhead = kFewRegisters ? 1 : 2;
  static constexpr int kStreamedBatch = least(kFewRegisters || sizeof(Item) > 8 ? 3 : 6, kStreamable);
  static constexpr int kHeldItems = kFitting / kHeldBatch * kHeldBatch;
  static constexpr int kStreamedItems = kStreamable / kStreamedBatch * kStreamedBatch;
  static constexpr int kStreamedTile = kStreamedItems * kThreads;
  static constexpr int kHalf = kFitting / 2 * kThreads;

  // With 32 copies of the histogram every lane has a bank to itself.
  static constexpr int kCopiesFitting = kFreeBytes / (kKeyBytes * kDigits * 4);
  static constexpr int kCopies = kCopiesFitting >= 32 ? 32 : kCopiesFitting >= 16 ? 16 : kCopiesFitting >= 4 ? 4 : 1;

  struct StreamedItems {
    Item staged[2 * kStreamedTile];
    Key counted[kStreamedTile];  // the keys of the next tile, each where only its thread looks
  };

  struct Shared : Tables {
    union alignas(16) {
      Item staged[kFitting * kThreads + kLanes];  // the last window of a drain looks past the tile
      StreamedItems streamed;
      U32 histogram[kKeyBytes * kDigits][kCopies];
    };
  };

  // Shared without its constructors, which a __shared__ variable must not have.
  struct Storage {
    alignas(Shared) unsigned char bytes[sizeof(Shared)];
  };
};

}  // namespace everkernel::detail::sort
