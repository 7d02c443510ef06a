// Causal attention for many rows, after their append. An item is one band for one bundle of heads. The loader streams
// its context, and every warp takes all of that for sixteen of the columns.
#pragma once

#include <kernels/attention/flash.cuh>

namespace everkernel::detail {

template <class Variant>
class PrefillAttention {
  static constexpr int kBundleHeads = prefill_packing(Variant::layout()).bundle_heads();
  static constexpr int kBundles = prefill_packing(Variant::layout()).bundles();
  using Heads = Bundle<Variant, kBundleHeads>;

  // The sums of a large head do not fit one warp's registers, so two warps take the same columns and half the values.
  static constexpr int kColumnWarps = prefill_packing(Variant::layout()).most_columns / 16;
  static constexpr int kOutputBlocks = ceil_div(Variant::kBlocks, kComputeWarps / kColumnWarps);

  static constexpr int kStageLeaves = smaller(Variant::kStageLeaves, Variant::kBlocks <= 4 ? 4 : 2);
  static constexpr int kStageTokens = kStageLeaves * kLeafTokens;
  static constexpr int kLeafBytes = Variant::layout().leaf_bytes();

 public:
  using Arguments = typename Variant::Arguments;
  static constexpr int kStageCapacity = kStageLeaves * kLeafBytes;
  static constexpr int kBytesInFlight = 4 * kStageBytes;

  /// The loader has waited for the append because of the cache, so it may read the bands too.
  static __device__ void load(const Arguments& arguments, LoadingTile& tile) {
    tile.rereads = true;
    for_each_item(arguments.operands, tile, [&](const Band& band, Heads heads) {
      stream_leaves<Variant, kStageLeaves>(arguments.operands, band.first.first_page, heads.kv_head(),
                                           first_token(band, arguments.operands.window) / kLeafTokens,
                                           ceil_div(band.first.position + band.rows, kLeafTokens), tile);
    });
  }

  static __device__ void run(const Arguments& arguments, StreamingTile& tile) {
    for_each_item(arguments.operands, tile,
                  [&](const Band& band, Heads heads) { attend(arguments, band, heads, tile); });
  }

 private:
  /// Tiles go round the SMs and items come longest first, so every other round goes backwards.
  template <class Visit>
  static __device__ void for_each_item(const AttentionOperands& operands, Tile tile, Visit visit) {
    const Band* bands = reinterpret_cast<const Band*>(operands.scratch.as<Byte>() + ScratchLayout::kBands);
#pragma unroll 1
    for (unsigned turn = tile.index;; turn += tile.count) {
      const unsigned items = operands.scratch.as<int>()[ScratchLayout::kBandCount / 4] * kBundles;
      const unsigned sms = gridDim.x, round = turn / sms;
      if (round * sms >= items) return;
      const unsigned index = round % 2 == 0 ? turn : (2 * round + 1) * sms - 1 - turn;
      if (index < items) visit(Band(bands[index / kBundles]), Heads{index % kBundles});
    }
  }

  static __device__ int first_token(const Band& band, int window) { return max(0, band.first.position - window + 1); }

  static __device__ void attend(const Arguments& arguments, const Band& band, Heads heads, StreamingTile& tile) {
    const AttentionOperands& operands = arguments.operands;
    const unsigned warp = tile.thread / 32, lane = tile.thread % 32, first_column = warp % kColumnWarps * 16;
    const int first_block = warp < kColumnWarps ? 0 : Variant::kBlocks - kOutputBlocks;
    // Columns that the item lacks repeat others.
    const auto row_of = [&](unsigned column) { return min(static_cast<int>(column / kBundleHeads), band.rows - 1); };
    const auto head_of = [&](unsigned column) {
      return heads.first_head() + min(static_cast<int>(column % kBundleHeads), heads.heads() - 1);
    };
    const unsigned columns[2] = {first_column + lane / 4, first_column + lane / 4 + 8};
    const auto query = [&](unsigned column) {
      return reinterpret_cast<const std::uint32_t*>(
          operands.scratch.as<Byte>() + ScratchLayout{Variant::layout()}.query(
                                            operands.rows.size(), band.first_row + row_of(column), head_of(column)));
    };
    FlashAttention<Variant, kStageLeaves, kOutputBlocks> flash(arguments, {query(columns[0]), query(columns[1])}, lane);

    const int window = operands.window, begin = first_token(band, window), end = band.first.position + band.rows;
    const int first_position = band.first.position + row_of(first_column);
    const int last_position =
        first_column < band.rows * kBundleHeads ? band.first.position + row_of(first_column + 15) : -1;
#pragma unroll 1
    for (int token = begin / kLeafTokens * kLeafTokens; token < end; token += kStageTokens) {
      const Stage stage = tile.acquire();
      if (token <= last_position) {
        Byte* memory = static_cast<Byte*>(stage.data);
        const bool is_edge = token + kStageTokens - 1 > first_position || token <= last_position - window;
        if (is_edge) clear_unused(memory, begin - token, end - token, lane);
        const int ahead = band.first.position - token;
        flash.add(memory, first_block, is_edge, {ahead + row_of(columns[0]), ahead + row_of(columns[1])}, window);
      }
      tile.release(stage);
    }

#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const bool exists = columns[i] < band.rows * kBundleHeads && columns[i] % kBundleHeads < heads.heads();
      float sink = 0;
      if constexpr (Variant::kSinks) sink = arguments.sinks[head_of(columns[i])] * kLog2E;
      flash.finish(i, sink, [&](int offset, std::uint32_t pair) {
        const int dimension = first_block * kBlockSide + offset;
        if (!exists || (Variant::kHeadDim % kBlockSide != 0 && dimension >= Variant::kHeadDim)) return;
        const unsigned index = Variant::output_index(operands, band.first_row + row_of(columns[i]),
                                                     head_of(columns[i]) * Variant::kHeadDim + dimension);
        operands.output.as<std::uint32_t>()[index / 2] = pair;
      });
    }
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
