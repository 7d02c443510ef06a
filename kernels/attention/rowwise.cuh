// Attention for a few rows, each with the very sums that it has in a step of its own. So a row finds the rows before it
// among the leaves from the cache, where it has put them itself.
#pragma once

#include <kernels/attention/attention.cuh>
#include <kernels/attention/earlier_rows.cuh>

namespace everkernel::detail {

/// A job is one tile of one row's own task. Each row has a scratch to itself.
template <class Variant>
class RowwiseAttention {
  using Single = PagedAttention<Variant, true, EarlierRows<Variant>>;
  using Plan = DecodePlan<Variant, true>;

 public:
  using Arguments = typename Variant::Arguments;
  static constexpr bool kCompiledApart = true;
  static constexpr int kStageCapacity = Single::kStageCapacity;

  struct Shared {
    typename Single::Shared single;
    alignas(Arguments) Byte arguments[sizeof(Arguments)];  // In registers they would leave too few.
  };

  static __device__ void load(const Arguments& arguments, LoadingTile& tile) {
    tile.rereads = true;
    for_each_job(arguments, tile, tile.lane, [&](int row) { Single::load(of_row(arguments, row), tile); });
  }

  static __device__ void run(const Arguments& arguments, StreamingTile& tile, Shared& shared) {
    auto& own = reinterpret_cast<Arguments&>(shared.arguments);
    for_each_job(arguments, tile, tile.thread, [&](int row) {
      if (tile.thread == 0) own = of_row(arguments, row);
      shared.single.earlier.find(arguments.operands, row, tile.thread);
      tile.sync();
      Single::run(own, tile, shared.single);
      tile.sync();
    });
  }

 private:
  static __device__ Arguments of_row(const Arguments& arguments, int row) {
    constexpr CacheLayout kLayout = Variant::layout();
    constexpr std::size_t kOutputBytes = sizeof(typename Variant::Output) * Variant::kHeads * Variant::kHeadDim;
    constexpr std::size_t kScratchBytes = ScratchLayout{kLayout}.decode_bytes();
    const AttentionOperands& all = arguments.operands;
    Arguments own = arguments;
    own.operands.qkv = {Span<const float>(all.qkv.data() + kLayout.qkv_index(row, 0), kLayout.qkv_index(1, 0)),
                        all.qkv.polled()};
    own.operands.rows = Span<const AttentionRow>(all.rows.data() + row, 1);
    own.operands.output = Span<Byte>(all.output.as<Byte>() + row * kOutputBytes, kOutputBytes);
    own.operands.scratch = Span<Byte>(all.scratch.as<Byte>() + row * kScratchBytes, kScratchBytes);
    return own;
  }

  /// While `visit(row)` runs, `tile` is that of the row's own task.
  template <class Visit>
  static __device__ void for_each_job(const Arguments& arguments, Tile& tile, std::uint32_t& thread, Visit visit) {
    const Tile whole = tile;
    const unsigned count = one_row_tiles(Variant::layout(), whole.count);
#pragma unroll 1
    for (unsigned job = whole.index;; job += whole.count) {
      forget(thread);
      const int lane = thread % 32, rows = arguments.operands.rows.size();
      const Plan plan(of_row(arguments, min(lane, rows - 1)), {0, count}, lane);
      const int splits = plan.splits(plan.item(0));
      const int pieces = lane < rows ? max(splits, arguments.operands.hands_off ? 1 : 0) : 0;
      const int end = sum_up_to_lane(pieces, lane), piece = job / Plan::kBundles;
      const int row = __popc(__ballot_sync(kAllLanes, end <= piece));
      if (row >= rows) break;

      // The last tile of an unused row hands off its zeros.
      const bool is_used = __shfl_sync(kAllLanes, splits, row) > 0;
      const unsigned index = job - __shfl_sync(kAllLanes, end - pieces, row) * Plan::kBundles;
      if (!is_used && index > 0) continue;
      tile.index = is_used ? index : count - 1, tile.count = count;
      visit(row);
    }
    tile = whole;
  }
};

}  // namespace everkernel::detail
