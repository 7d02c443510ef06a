// Paged attention for up to 32 rows, with the append. The loader streams an item's leaves and the warps take them in
// turn. The step's own tokens never come from the cache, so nothing waits for the append: the first split makes a
// fresh leaf of them in shared memory, attends to that, and copies its band's to the cache.
#pragma once

#include <kernels/attention/merge.cuh>
#include <kernels/attention/step_vectors.cuh>

namespace everkernel::detail {

struct NoEarlierRows {};

/// `Earlier` is for one row of a matched step.
template <class Variant, bool kOneRow, class Earlier = NoEarlierRows>
class PagedAttention {
  static constexpr bool kMends = !kIsSame<Earlier, NoEarlierRows>;
  using Plan = DecodePlan<Variant, kOneRow>;
  using Item = typename Plan::Item;
  using Merge = AttentionMerge<Variant, kOneRow>;
  using Vectors = StepVectors<Variant, kOneRow>;
  static constexpr int kBlocks = Variant::kBlocks;
  static constexpr int kStageLeaves = Variant::kStageLeaves;
  static constexpr int kLeafBytes = Variant::layout().leaf_bytes();

  // Several rows give each warp more leaves, and two at once overlap their latencies.
  static constexpr int kStepLeaves = !kOneRow && kStageLeaves % 4 == 0 ? 2 : 1;

  struct Apart {
    Vectors vectors;
    union {
      Earlier earlier;
      typename Merge::Shared merge;
    };
  };
  union Overlaid {
    Vectors vectors;
    typename Merge::Shared merge;
  };

 public:
  using Arguments = typename Variant::Arguments;
  static constexpr bool kCompiledApart = true;
  static constexpr int kStageCapacity = kStageLeaves * kLeafBytes;
  using Shared = Conditional<kOneRow, Apart, Overlaid>;

  static __device__ void load(const Arguments& arguments, LoadingTile& tile) {
    for_each_item(arguments, tile, tile.lane, [&](const Plan& plan, const Item& item, bool /*is_last*/) {
      const TokenRange range = plan.range(item);
      if (item.split >= range.splits) return;
      stream_leaves<Variant, kStageLeaves>(arguments.operands, item.first.first_page, item.bundle.kv_head(),
                                           range.first_leaf, range.end_leaf, tile);
    });
  }

  static __device__ void run(const Arguments& arguments, StreamingTile& tile, Shared& shared) {
    for_each_item(arguments, tile, tile.thread, [&](const Plan& plan, const Item& item, bool is_last) {
      attend(arguments, plan, item, tile, shared);
      if (!is_last) tile.sync();
    });
    if (arguments.operands.hands_off) hand_zeros(arguments.operands, tile);
  }

 private:
  template <class Visit>
  static __device__ void for_each_item(const Arguments& arguments, Tile tile, std::uint32_t& thread, Visit visit) {
#pragma unroll 1
    for (int index = tile.index;; index += tile.count) {
      // Anew for each item, because the plan's registers are needed in between.
      forget(thread);
      const Plan plan(arguments, tile, thread % 32);
      if (!kOneRow && index >= plan.items()) return;
      const bool is_last = kOneRow || index + tile.count >= plan.items();
      visit(plan, plan.item(index), is_last);
      if (is_last) return;
    }
  }

  static __device__ void attend(const Arguments& arguments, const Plan& plan, const Item& item, StreamingTile& tile,
                                Shared& shared) {
    const AttentionOperands& operands = arguments.operands;
    const int warp = tile.thread / 32, lane = tile.thread % 32;
    const WarpGrid grid(item.columns());
    const Scoring<Variant::kCap> scoring(arguments, operands.scale);
    const bool appends = Vectors::appends(item, warp);
    RunningAttention<Variant> running;
    uint2 queries[kBlocks];
    TokenRange range{};

    // A sequence whose rows do not fit one fresh leaf takes two rounds.
    int first_fresh = __ffs(item.fresh) - 1, page = 0;
#pragma unroll 1
    for (;; first_fresh += kLeafTokens) {
      const std::uint32_t slots = item.split == 0 ? item.fresh >> first_fresh : 0;
      const bool takes_fresh = slots != 0 && grid.turn(warp) == grid.turns() - 1;
      std::uint32_t seen[2] = {1, 1};
      shared.vectors.prepare(operands, item, first_fresh, slots, tile, [&] {
        range = plan.range(item);
        if (kOneRow && item.split >= range.splits) return false;
        if (appends && (kOneRow || item.has_row(lane))) page = Variant::page_of(operands, plan.row());
        if (!kOneRow && takes_fresh)
          find_seen(plan, item, grid.first_column(warp), first_fresh, operands.window, lane, seen);
        if constexpr (kMends) shared.earlier.prepare(operands, item.bundle.kv_head(), range, tile);
        return true;
      });
      if (kOneRow && item.split >= range.splits) return;
      tile.sync();

      shared.vectors.load_queries(grid.first_column(warp), lane, queries);
      if (takes_fresh) running.template add<1>(shared.vectors.fresh_leaf(lane), queries, slots, seen, scoring, lane);
      if (kOneRow || slots >> kLeafTokens == 0) break;
      if (appends) shared.vectors.append(operands, item, first_fresh, page, tile.thread);
      tile.sync();
    }

    int oldest[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      oldest[i] =
          Plan::of_row(item.depth, item.row_of(grid.first_column(warp) + lane % 4 * 2 + i)) - operands.window + 1;
    }
    const int own_position = (item.fresh >> lane & 1) != 0 ? plan.row().position : -1;
    const bool has_stale = !kOneRow && __popc(item.fresh) > item.rows;
    const int end = kStepLeaves == 1 ? range.end : min(range.end, range.end_leaf * kLeafTokens);

    const auto add = [&](void* stage, int place, int leaf) {
      if constexpr (kMends) shared.earlier.mend(static_cast<Byte*>(stage) + place * kLeafBytes, leaf, lane);
      const auto from = [&](int token) { return __funnelshift_lc(0, ~0U, max(token - leaf * kLeafTokens, 0)); };
      std::uint32_t live = from(range.begin) & ~from(end);
      if (has_stale) live &= ~or_lanes(from(own_position) & ~from(own_position + 1));
      const std::uint32_t seen[2] = {kOneRow ? live : live & from(oldest[0]), kOneRow ? live : live & from(oldest[1])};
      running.template add<kStepLeaves>(Leaf<Variant>(stage, lane).next(place), queries, live, seen, scoring, lane);
    };
    take_turns<kStageLeaves>(range.first_leaf, range.end_leaf, range.first_leaf + grid.turn(warp) * kStepLeaves,
                             grid.turns() * kStepLeaves, tile, add);

    // Only now, since releasing a stage would wait for these stores.
    if (appends) shared.vectors.append(operands, item, first_fresh, page, tile.thread);
    if constexpr (kMends) tile.sync();
    Merge::finish(arguments, item, range.splits, running, tile, shared.merge);
  }

  /// The reader of an unused row may poll all the same. The last tiles are the likeliest to be idle.
  static __device__ void hand_zeros(const AttentionOperands& operands, const StreamingTile& tile) {
    using Output = typename Variant::Output;
    constexpr int kWidth = Variant::kHeads * Variant::kHeadDim;
#pragma unroll 1
    for (int row = tile.count - 1 - tile.index; row < static_cast<int>(operands.rows.size()); row += tile.count) {
      if (operands.rows[row].position >= 0) continue;
#pragma unroll 1
      for (int at = 2 * tile.thread; at < kWidth; at += 2 * kStreamingThreads) {
        hand_pair(operands.output.as<Output>() + row * kWidth + at, 0);
      }
    }
  }

  /// Which slots of the fresh leaf this lane's two columns see.
  static __device__ void find_seen(const Plan& plan, const Item& item, int first_column, int first_fresh, int window,
                                   int lane, std::uint32_t (&seen)[2]) {
    const int last_row = min(item.row_of(first_column + 7), item.first_row + item.rows - 1);
#pragma unroll 1
    for (int row = item.row_of(first_column); row <= last_row; ++row) {
      const int position = item.first.position + row - item.first_row, depth = Plan::of_row(item.depth, row);
      const bool is_early_enough = Variant::kBothWays || plan.row().position <= position;
      std::uint32_t rows = __ballot_sync(kAllLanes, is_early_enough && item.depth > depth - window);
      if constexpr (Variant::kTree) rows &= Plan::of_row(item.shown, row);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (item.row_of(first_column + lane % 4 * 2 + i) == row) seen[i] = (rows & item.fresh) >> first_fresh;
      }
    }
  }
};

}  // namespace everkernel::detail
