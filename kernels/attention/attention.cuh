// Paged attention for up to 32 rows, with the append. The loader streams an item's leaves and the warps take them in
// turn. The step's own tokens never come from the cache, so nothing waits for the append: the first split makes a
// fresh leaf of them in shared memory, attends to that, and copies its band's to the cache.
#pragma once

#include <kernels/attention/head_vector.cuh>
#include <kernels/attention/merge.cuh>

namespace everkernel::detail {

template <class Variant, bool kOneRow>
class PagedAttention {
  using Plan = DecodePlan<Variant, kOneRow>;
  using Item = typename Plan::Item;
  using Merge = AttentionMerge<Variant, kOneRow>;
  static constexpr int kBlocks = Variant::kBlocks;
  static constexpr int kStageLeaves = Variant::kStageLeaves;
  static constexpr int kLeafBytes = Variant::layout().leaf_bytes();
  static constexpr int kLastWarp = kComputeWarps - 1;

  // One spare piece keeps a vector's pieces in different banks.
  static constexpr int kFreshStride = kPieceStride + kPieceBytes;
  static constexpr int kQueryStride =
      (larger(8, power_of_two_from(Plan::kBundleHeads* Plan::kBandRows)) + 1) * kPieceBytes;

  // A vector gets as many lanes as still let the usual item's vectors be loaded all at once.
  static constexpr int kUsualVectors = kOneRow ? power_of_two_from(Plan::kBundleHeads + 2) : 32;
  static constexpr int kVectorLanes =
      smaller(32, larger(kStreamingThreads / kUsualVectors, power_of_two_from(kBlocks)));
  using Vector = HeadVector<Variant, kVectorLanes, ceil_div(Variant::kHeadDim / 2, kVectorLanes)>;

  struct Vectors {
    alignas(16) Byte queries[2 * kBlocks * kQueryStride];
    alignas(16) Byte fresh[Variant::layout().leaf_bytes(kFreshStride)];
  };

 public:
  using Arguments = typename Variant::Arguments;
  static constexpr bool kCompiledApart = true;
  static constexpr int kStageCapacity = kStageLeaves * kLeafBytes;

  union Shared {
    Vectors vectors;
    typename Merge::Shared merge;
  };

  static __device__ void load(const Arguments& arguments, LoadingTile& tile) {
    const Plan plan(arguments, tile, lane());
#pragma unroll 1
    for (int index = tile.index; index < plan.items(); index += tile.count) {
      const Item item = plan.item(index);
      const TokenRange range = plan.range(item);
      if (item.split >= range.splits) continue;
      stream_leaves<Variant, kStageLeaves>(arguments.operands, item.first.first_page, item.bundle.kv_head(),
                                           range.first_leaf, range.end_leaf, tile);
    }
  }

  static __device__ void run(const Arguments& arguments, StreamingTile& tile, Shared& shared) {
    const Plan plan(arguments, tile, tile.thread % 32);
#pragma unroll 1
    for (int index = tile.index; index < plan.items(); index += tile.count) {
      if (index != tile.index) tile.sync();
      attend(arguments, plan, plan.item(index), tile, shared);
    }
  }

 private:
  static __device__ void attend(const Arguments& arguments, const Plan& plan, const Item& item, StreamingTile& tile,
                                Shared& shared) {
    const AttentionOperands& operands = arguments.operands;
    const int warp = tile.thread / 32, lane = tile.thread % 32;
    const WarpGrid grid(item.columns());
    const Scoring<Variant::kCap> scoring(arguments, operands.scale);
    const bool appends = warp == kLastWarp && item.split == 0 && item.bundle.index % item.bundle.kPerKvHead == 0;
    const bool is_idle = kOneRow && item.split >= plan.range(item).splits;
    RunningAttention<Variant> running;
    uint2 queries[kBlocks];

    // Slot i of the fresh leaf is row `first_fresh + i`. A sequence whose rows do not fit one leaf takes two rounds.
    int first_fresh = __ffs(item.fresh) - 1, page = 0;
#pragma unroll 1
    for (;; first_fresh += kLeafTokens) {
      const std::uint32_t slots = item.split == 0 ? item.fresh >> first_fresh : 0;
      // Even for an idle item, or the compiler would hold the loads back until the single row's position has come.
      prepare_vectors(operands, item, first_fresh, min(32 - __clz(slots), kLeafTokens), is_idle, tile, shared.vectors);
      if (kOneRow && item.first.position < 0 && item.split == 0 && operands.hands_off)
        Merge::hand_zeros(operands, item, tile);
      if (is_idle) return;
      if (appends && is_in_band(item, lane)) page = Variant::page_of(operands, plan.row());
      tile.sync();

      const Byte* mine = shared.vectors.queries + grid.first_column(warp) * kPieceBytes + lane * 4;
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        queries[block] = {*reinterpret_cast<const std::uint32_t*>(mine + 2 * block * kQueryStride),
                          *reinterpret_cast<const std::uint32_t*>(mine + (2 * block + 1) * kQueryStride)};
      }
      if (slots != 0 && grid.turn(warp) == grid.turns() - 1) {
        std::uint32_t seen[2] = {1, 1};
        if constexpr (!kOneRow)
          find_seen(plan, item, grid.first_column(warp), first_fresh, operands.window, lane, seen);
        running.add(Leaf<Variant, kFreshStride>(shared.vectors.fresh, lane), queries, slots, seen, scoring, lane);
      }
      if (kOneRow || slots >> kLeafTokens == 0) break;
      if (appends) append(operands, item, first_fresh, page, lane, shared.vectors);
      tile.sync();
    }

    const TokenRange range = plan.range(item);
    int oldest[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      oldest[i] =
          Plan::of_row(item.depth, row_of(item, grid.first_column(warp) + lane % 4 * 2 + i)) - operands.window + 1;
    }
    const int own_position = (item.fresh >> lane & 1) != 0 ? plan.row().position : -1;
    const bool has_stale = !kOneRow && __popc(item.fresh) > item.rows;

    int leaf = range.first_leaf + grid.turn(warp);
#pragma unroll 1
    for (int first = range.first_leaf; first < range.end_leaf; first += kStageLeaves) {
      const Stage stage = tile.acquire();
#pragma unroll 1
      for (; leaf < min(first + kStageLeaves, range.end_leaf); leaf += grid.turns()) {
        const auto before = [&](int token) { return (1U << min(max(token - leaf * kLeafTokens, 0), kLeafTokens)) - 1; };
        std::uint32_t live = before(range.end) & ~before(range.begin);
        if (has_stale) live &= ~or_lanes(before(own_position + 1) & ~before(own_position));
        const std::uint32_t seen[2] = {kOneRow ? live : live & ~before(oldest[0]),
                                       kOneRow ? live : live & ~before(oldest[1])};
        running.add(Leaf<Variant>(static_cast<const Byte*>(stage.data) + (leaf - first) * kLeafBytes, lane), queries,
                    live, seen, scoring, lane);
      }
      tile.release(stage);
    }
    // Only now, since releasing a stage would wait for these stores.
    if (appends) append(operands, item, first_fresh, page, lane, shared.vectors);
    Merge::finish(arguments, item, range.splits, running, tile, shared.merge);
  }

  static __device__ int row_of(const Item& item, unsigned column) {
    return kOneRow ? 0 : item.first_row + column / Plan::kBundleHeads;
  }

  static __device__ bool is_in_band(const Item& item, int lane) {
    return kOneRow || static_cast<unsigned>(lane - item.first_row) < item.rows;
  }

  /// Puts the item's queries, and the keys and values of `slots` rows, into shared memory.
  static __device__ void prepare_vectors(const AttentionOperands& operands, const Item& item, int first_fresh,
                                         int slots, bool is_idle, StreamingTile& tile, Vectors& to) {
    constexpr CacheLayout kLayout = Variant::layout();
    const int count = item.columns() + 2 * slots;
#pragma unroll 1
    for (int first = tile.thread / 32 * (32 / kVectorLanes); first < count; first += kStreamingThreads / kVectorLanes) {
      const int index = min(first + static_cast<int>(tile.thread % 32 / kVectorLanes), count - 1);
      const bool is_query = index < item.columns(), is_value = !is_query && (index - item.columns()) % 2 != 0;
      const int slot = kOneRow ? 0 : (index - item.columns()) >> 1;
      const int row = is_query ? row_of(item, index) : first_fresh + slot;
      const int head = is_query ? item.bundle.first_head() + min(index % Plan::kBundleHeads, item.bundle.heads() - 1)
                                : Variant::kHeads + (is_value ? Variant::kKvHeads : 0) + item.bundle.kv_head();

      typename Vector::Rotation rotation(operands.frequencies, tile.thread);
      const Vector gains = Vector::gains(operands, is_query, tile.thread);
      const int at = kLayout.qkv_index(row, head);
      Vector vector = kOneRow ? Vector::poll_from(&operands.qkv[at], tile.thread)
                              : Vector(Activations<const float>(operands.qkv).from(at), tile.thread);
      rotation.turn_to(Plan::of_row(item.depth, row));
      if (kOneRow && operands.qkv.polled() && !is_idle) vector.await(&operands.qkv[at], tile);
      vector.prepare(is_value, gains, operands.norm_epsilon, rotation, tile.thread);

      if constexpr (Variant::kCoded) {
        const float scale = vector.scale(tile.thread);
        if (is_query) vector.store_numbers(to.queries + index * kPieceBytes, kQueryStride, tile.thread);
        if (!is_query) vector.store_codes(to.fresh, is_value, slot, kFreshStride, scale, tile.thread);
      } else {
        vector.store_numbers(
            is_query ? to.queries + index * kPieceBytes : to.fresh + kLayout.vector(is_value, slot, kFreshStride),
            is_query ? kQueryStride : kFreshStride, tile.thread);
      }
    }
  }

  /// Which slots of the fresh leaf this lane's two columns see.
  static __device__ void find_seen(const Plan& plan, const Item& item, int first_column, int first_fresh, int window,
                                   int lane, std::uint32_t (&seen)[2]) {
    const int last_row = min(row_of(item, first_column + 7), item.first_row + item.rows - 1);
#pragma unroll 1
    for (int row = row_of(item, first_column); row <= last_row; ++row) {
      const int position = item.first.position + row - item.first_row, depth = Plan::of_row(item.depth, row);
      std::uint32_t rows = __ballot_sync(kAllLanes, plan.row().position <= position && item.depth > depth - window);
      if constexpr (Variant::kTree) rows &= Plan::of_row(item.shown, row);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (row_of(item, first_column + lane % 4 * 2 + i) == row) seen[i] = (rows & item.fresh) >> first_fresh;
      }
    }
  }

  /// One warp copies the band's rows from the fresh leaf to the cache. `page` is that of this lane's row.
  static __device__ void append(const AttentionOperands& operands, const Item& item, int first_fresh, int page,
                                int lane, const Vectors& from) {
    constexpr CacheLayout kLayout = Variant::layout();
    const int end = min(item.first_row + item.rows, first_fresh + kLeafTokens);
#pragma unroll 1
    for (int row = max(item.first_row, first_fresh); row < end; ++row) {
      const unsigned position = item.first.position + row - item.first_row;
      const int slot = position % kLeafTokens, fresh_slot = row - first_fresh;
      Byte* leaf =
          operands.appended.as<Byte>() + kLayout.leaf(Plan::of_row(page, row), item.bundle.kv_head(), position);
#pragma unroll 1
      for (int piece = lane; piece < 2 * kLayout.pieces(); piece += 32) {
        *reinterpret_cast<uint4*>(leaf + slot * kPieceBytes + piece * kPieceStride) =
            *reinterpret_cast<const uint4*>(from.fresh + fresh_slot * kPieceBytes + piece * kFreshStride);
      }
      if (Variant::kCoded && lane < 2) {
        *reinterpret_cast<float*>(leaf + kLayout.scale(lane, slot)) =
            *reinterpret_cast<const float*>(from.fresh + kLayout.scale(lane, fresh_slot, kFreshStride));
      }
    }
  }
};

}  // namespace everkernel::detail
