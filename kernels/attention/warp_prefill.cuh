// The prefill for any head, cache and GPU. The loader streams an item's context, and every warp takes all of that for
// sixteen of the columns, through its registers.
#pragma once

#include <kernels/attention/flash.cuh>
#include <kernels/attention/prefill_item.cuh>
#include <kernels/attention/products.cuh>

namespace everkernel::detail {

template <class Variant>
class WarpPrefill {
  using Item = PrefillItem<Variant>;

  // The sums of a large head do not fit one warp's registers, so two warps take the same columns and half the values.
  static constexpr int kColumnWarps = prefill_packing(Variant::layout()).most_columns / 16;
  static constexpr int kOutputBlocks = ceil_div(Variant::kBlocks, kComputeWarps / kColumnWarps);

  static constexpr int kStageLeaves = smaller(Variant::kStageLeaves, Variant::kBlocks <= 4 ? 4 : 2);
  static constexpr int kStageTokens = kStageLeaves * kLeafTokens;
  static constexpr int kLeafBytes = Variant::layout().leaf_bytes();
  using Softmax = FlashSoftmax<Variant, kStageLeaves, kOutputBlocks>;
  using Products = WarpProducts<Variant, kStageLeaves, kOutputBlocks>;
  using Queries = FlashQueries<Variant::kBlocks>;

 public:
  using Arguments = typename Variant::Arguments;
  using Shared = typename Queries::Shared;
  static constexpr int kStageCapacity = kStageLeaves * kLeafBytes;
  static constexpr int kBytesInFlight = 4 * kStageBytes;

  /// The loader has waited for the append because of the cache, so it may read the bands too.
  static __device__ void load(const Arguments& arguments, LoadingTile& tile) {
    const AttentionOperands& operands = arguments.operands;
    tile.rereads = true;
    for_each_item(operands, tile, [&](const Item& item) {
      stream_leaves<Variant, kStageLeaves>(operands, item.band.first.first_page, item.heads.kv_head(),
                                           item.first_leaf(operands.window), item.end_leaf(), tile);
    });
  }

  static __device__ void run(const Arguments& arguments, StreamingTile& tile, Shared& shared) {
    for_each_item(arguments.operands, tile, [&](const Item& item) { attend(arguments, item, tile, shared); });
    // Or the lanes would meet again only in the main loop, which would then keep a register for that through all tasks.
    converge_warp();
  }

 private:
  template <class Visit>
  static __device__ void for_each_item(const AttentionOperands& operands, Tile tile, Visit visit) {
#pragma unroll 1
    for (unsigned turn = tile.index;; turn += tile.count) {
      const Item item = Item::at(operands, turn);
      if (item.band.rows == 0) return;
      visit(item);
    }
  }

  static __device__ unsigned first_column(unsigned thread) { return thread / 32 % kColumnWarps * 16; }
  static __device__ unsigned own_column(unsigned thread, int i) {
    return first_column(thread) + thread % 32 / 4 + 8 * i;
  }
  static __device__ int first_block(unsigned thread) {
    return thread / 32 < kColumnWarps ? 0 : Variant::kBlocks - kOutputBlocks;
  }

  static __device__ void attend(const Arguments& arguments, const Item& item, StreamingTile& tile, Shared& shared) {
    const AttentionOperands& operands = arguments.operands;
    forget(tile.thread);
    const auto query = [&](int i) {
      return reinterpret_cast<const std::uint32_t*>(item.query(operands, own_column(tile.thread, i)));
    };
    const std::uint32_t* const columns[2] = {query(0), query(1)};
    const Queries queries(columns, tile.thread, shared);
    Softmax softmax(arguments, tile.thread % 32);

    const auto inner = item.inner(first_column(tile.thread), 16, kStageTokens, operands.window);
    const int own_end =
        first_column(tile.thread) < item.columns() ? item.position(first_column(tile.thread) + 15) + 1 : 0;
#pragma unroll 1
    for (int token = item.first_leaf(operands.window) * kLeafTokens; token < item.end_token(); token += kStageTokens) {
      const Stage stage = tile.acquire();
      if (token < own_end) {
        if (!inner.has(token)) {
          clear_unused(static_cast<Byte*>(stage.data), item.first_token(operands.window) - token,
                       item.end_token() - token, tile.thread % 32);
        }
        typename Softmax::Scores scores;
        typename Softmax::Weights weights;
        Products::keys(stage, queries, tile.thread % 32, scores);
        softmax.correct(scores, stage.data);
        if (!inner.has(token)) {
          forget(tile.thread);
          softmax.mask(scores, item.ahead(first_column(tile.thread), tile.thread % 32, token), operands.window);
        }
        softmax.weigh(scores, stage.data, weights);
        Products::add_values(stage.data, first_block(tile.thread), weights, tile.thread % 32, softmax.sums());
      }
      tile.release(stage);
    }
    forget(tile.thread);
    item.store(arguments, softmax, first_column(tile.thread), first_block(tile.thread), tile.thread % 32);
  }

  /// Zeroes the values outside [begin, end) of a stage, or just their scales. They may hold NaN, which a weight of zero
  /// would not remove. Each warp does so for itself, and all write the same.
  static __device__ void clear_unused(Byte* stage, int begin, int end, int lane) {
    constexpr CacheLayout kLayout = Variant::layout();
#pragma unroll 1
    for (int token = lane; token < kStageTokens; token += 32) {
      if (token >= begin && token < end) continue;
      Byte* leaf = stage + token / kLeafTokens * kLeafBytes;
      if constexpr (Variant::kCoded) {
        *reinterpret_cast<float*>(leaf + kLayout.scale(true, token % kLeafTokens)) = 0;
      } else {
#pragma unroll
        for (int piece = 0; piece < kLayout.pieces(); ++piece) {
          *reinterpret_cast<uint4*>(leaf + kLayout.vector(true, token % kLeafTokens) + piece * kPieceStride) = {};
        }
      }
    }
    __syncwarp();
  }
};

}  // namespace everkernel::detail
