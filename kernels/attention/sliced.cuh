// Attention for heads above 256, of any number of rows, after their append. No warp has the registers for such a head,
// so four share sixteen columns. Each takes a slice of the dimensions, of queries, keys and values alike, and they add
// their scores up through shared memory. Few rows also split their contexts among tiles, which MergeSplits joins.
#pragma once

#include <kernels/attention/flash.cuh>
#include <kernels/attention/prefill_item.cuh>

namespace everkernel::detail {

template <class Variant>
class SlicedAttention {
  using Item = PrefillItem<Variant>;
  using T = typename Variant::Number;

  static constexpr int kSlices = kSlicedHeadStep / kBlockSide;
  static constexpr int kSliceBlocks = Variant::kBlocks / kSlices;
  static_assert(kComputeWarps / kSlices * 16 == prefill_packing(Variant::layout()).most_columns);

  /// A leaf of 16-bit numbers takes a stage for its keys and one for its values.
  static constexpr int kLeafStages = Variant::kCoded ? 1 : 2;
  using StagedLeaf = Leaf<Variant, kPieceStride, kLeafStages == 2>;
  using Softmax = FlashSoftmax<Variant, 1, kSliceBlocks>;

 public:
  using Arguments = typename Variant::Arguments;
  static constexpr bool kCompiledApart = true;
  static constexpr int kStageCapacity = Variant::layout().leaf_bytes() / kLeafStages;
  static constexpr int kBytesInFlight = 4 * kStageBytes;

  /// Each warp's part of the scores. Leaves use the two in turn, so one barrier for each is enough.
  struct Shared {
    float4 scores[2][kComputeWarps][2][32];
  };

  /// The loader has waited for the append because of the cache, so it may read the bands too.
  static __device__ void load(const Arguments& arguments, LoadingTile& tile) {
    const AttentionOperands& operands = arguments.operands;
    tile.rereads = operands.rows.size() > 1;
    for_each_split(operands, tile, [&](const Item& item, int first_leaf, int splits) {
      const int end = item.end_leaf();
      int pages = 0;
#pragma unroll 1
      for (int leaf = first_leaf, place = 0; leaf < end; leaf += splits, place = (place + 1) % 32) {
        if (place == 0) {
          const int own = min(leaf + static_cast<int>(tile.lane) * splits, end - 1);
          pages = Variant::page_of(operands, {own * kLeafTokens, item.band.first.first_page});
        }
        const int page = __shfl_sync(kAllLanes, pages, place);
        const Byte* from =
            operands.cache.as<const Byte>() + Variant::layout().leaf(page, item.heads.kv_head(), leaf * kLeafTokens);
#pragma unroll 1
        for (int stage = 0; stage < kLeafStages; ++stage) {
          tile.copy(from + stage * kStageCapacity, kStageCapacity);
          tile.commit();
        }
      }
    });
  }

  static __device__ void run(const Arguments& arguments, StreamingTile& tile, Shared& shared) {
    int side = 0;
    for_each_split(arguments.operands, tile, [&](const Item& item, int first_leaf, int splits) {
      attend(arguments, item, first_leaf, splits, side, tile, shared);
    });
    converge_warp();
  }

 private:
  /// Calls `visit(item, first leaf, splits)` for each of the tile's splits that has a leaf.
  template <class Visit>
  static __device__ void for_each_split(const AttentionOperands& operands, Tile tile, Visit visit) {
    const int splits = sliced_splits(Variant::layout(), operands.rows.size());
    const unsigned items = operands.scratch.as<int>()[ScratchLayout::kBandCount / 4] * Item::kBundles;
    const Band* bands = reinterpret_cast<const Band*>(operands.scratch.as<Byte>() + ScratchLayout::kBands);
#pragma unroll 1
    for (unsigned turn = tile.index; turn < items * splits; turn += tile.count) {
      const unsigned index = turn >> (__ffs(splits) - 1);
      const Item item{bands[index / Item::kBundles], {index % Item::kBundles}};
      const int first_leaf = item.first_leaf(operands.window) + static_cast<int>(turn & (splits - 1));
      if (first_leaf < item.end_leaf()) visit(item, first_leaf, splits);
    }
  }

  static __device__ unsigned first_column(unsigned thread) { return thread / 32 / kSlices * 16; }
  static __device__ unsigned own_column(unsigned thread, int i) {
    return first_column(thread) + thread % 32 / 4 + 8 * i;
  }
  static __device__ int first_block(unsigned thread) { return thread / 32 % kSlices * kSliceBlocks; }

  static __device__ void attend(const Arguments& arguments, const Item& item, int first_leaf, int splits, int& side,
                                StreamingTile& tile, Shared& shared) {
    const AttentionOperands& operands = arguments.operands;
    forget(tile.thread);
    const unsigned thread = tile.thread, lane = thread % 32;
    const bool has_columns = first_column(thread) < item.columns();
    uint4 queries[kSliceBlocks];
    load_queries(operands, item, thread, queries);
    Softmax softmax(arguments, lane);

#pragma unroll 1
    for (int leaf = first_leaf; leaf < item.end_leaf(); leaf += splits, side ^= 1) {
      Stage stage = tile.acquire();
      if (has_columns) multiply_keys({stage.data, lane}, queries, thread, shared.scores[side][thread / 32]);
      if constexpr (kLeafStages == 2) tile.release(stage);
      tile.sync();
      if constexpr (kLeafStages == 2) stage = tile.acquire();
      if (has_columns) {
        const int token = leaf * kLeafTokens;
        typename Softmax::Scores scores;
        typename Softmax::Weights weights;
        add_slices(shared.scores[side], thread, scores);
        softmax.correct(scores, stage.data);
        softmax.mask(scores, item.ahead(first_column(thread), lane, token), operands.window);
        softmax.weigh(scores, stage.data, weights);
        add_values({stage.data, lane}, weights[0], item.first_token(operands.window) - token, item.end_token() - token,
                   thread, softmax.sums());
      }
      tile.release(stage);
    }
    if (!has_columns) return;
    if (splits == 1) return item.store(arguments, softmax, first_column(thread), first_block(thread), lane);
    store_partial(operands, item, softmax, first_leaf & (splits - 1), splits, thread);
  }

  /// As A operands.
  static __device__ void load_queries(const AttentionOperands& operands, const Item& item, unsigned thread,
                                      uint4 (&queries)[kSliceBlocks]) {
    const auto words_of = [&](int i) {
      return reinterpret_cast<const std::uint32_t*>(item.query(operands, own_column(thread, i))) +
             8 * first_block(thread) + thread % 4;
    };
    const std::uint32_t *upper = words_of(0), *lower = words_of(1);
#pragma unroll
    for (int block = 0; block < kSliceBlocks; ++block) {
      queries[block] = {upper[8 * block], lower[8 * block], upper[8 * block + 4], lower[8 * block + 4]};
    }
  }

  static __device__ void multiply_keys(const StagedLeaf& leaf, const uint4 (&queries)[kSliceBlocks], unsigned thread,
                                       float4 (&scores)[2][32]) {
    float sums[2][4] = {};
#pragma unroll
    for (int block = 0; block < kSliceBlocks; ++block) {
      const uint4 keys = leaf.template keys<Operand::b>(first_block(thread) + block);
      mma<T>(sums[0], queries[block], keys.x, keys.y);
      mma<T>(sums[1], queries[block], keys.z, keys.w);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      scores[half][thread % 32] = {sums[half][0], sums[half][1], sums[half][2], sums[half][3]};
    }
  }

  /// All four warps add in the same order, and so get the same weights.
  static __device__ void add_slices(const float4 (&parts)[kComputeWarps][2][32], unsigned thread,
                                    typename Softmax::Scores& scores) {
#pragma unroll
    for (int i = 0; i < 2 * kSlices; ++i) {
      const int slice = i / 2, half = i % 2;
      const float4 part = parts[thread / 32 / kSlices * kSlices + slice][half][thread % 32];
      const float values[4] = {part.x, part.y, part.z, part.w};
#pragma unroll
      for (int j = 0; j < 4; ++j) scores[half][j] = slice == 0 ? values[j] : scores[half][j] + values[j];
    }
  }

  /// A slot outside [begin, end) may hold NaN, which a weight of zero would not remove. Among codes only its scale can,
  /// and that is in the weights by now.
  static __device__ void add_values(const StagedLeaf& leaf, uint4 weights, int begin, int end, unsigned thread,
                                    typename Softmax::Sums& sums) {
    const auto mask_of = [&](int slot) {
      return (slot >= begin && slot < end ? 0xFFFFU : 0) | (slot + 1 >= begin && slot + 1 < end ? 0xFFFF0000U : 0);
    };
    std::uint32_t low = mask_of(thread % 4 * 2), high = mask_of(thread % 4 * 2 + 8);
    if constexpr (Variant::kCoded) {
      weights = {weights.x & low, weights.y & low, weights.z & high, weights.w & high};
      low = high = ~0U;
    }
#pragma unroll
    for (int block = 0; block < kSliceBlocks; ++block) {
      const uint4 values = leaf.template values<Operand::b>(first_block(thread) + block);
      mma<T>(sums[2 * block], weights, values.x & low, values.y & high);
      mma<T>(sums[2 * block + 1], weights, values.z & low, values.w & high);
    }
  }

  static __device__ void store_partial(const AttentionOperands& operands, const Item& item, Softmax& softmax, int split,
                                       int splits, unsigned thread) {
    constexpr ScratchLayout kScratch{Variant::layout()};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const unsigned column = own_column(thread, i);
      const float2 peak_and_weight = softmax.peak_and_weight(i);
      if (column >= item.columns() || column % Item::kBundleHeads >= item.heads.heads()) continue;
      const std::size_t first = kScratch.sliced_partials(
          operands.rows.size(), item.band.first_row + item.row_of(column), item.head_of(column), splits);
      float* partial = reinterpret_cast<float*>(operands.scratch.as<Byte>() + first) + split * kScratch.column_floats();
      float* own = partial + first_block(thread) * kBlockSide + thread % 4 * 2;
#pragma unroll
      for (int eight = 0; eight < 2 * kSliceBlocks; ++eight) {
        *reinterpret_cast<float2*>(own + 8 * eight) = {softmax.sums()[eight][2 * i], softmax.sums()[eight][2 * i + 1]};
      }
      if (own == partial) *reinterpret_cast<float2*>(partial + Variant::kHeadDim) = peak_and_weight;
    }
  }
};

}  // namespace everkernel::detail
