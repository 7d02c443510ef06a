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
  using Flash = FlashAttention<Variant, kStageLeaves, kOutputBlocks>;
  /// The columns of the warps that multiply together.
  static constexpr int kTeamColumns = 16 * Flash::Products::kWarps;

 public:
  using Arguments = typename Variant::Arguments;
  using Shared = typename FlashQueries<Variant::kBlocks>::Shared;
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

  static __device__ void run(const Arguments& arguments, StreamingTile& tile, Shared& shared) {
    for_each_item(arguments.operands, tile,
                  [&](const Band& band, Heads heads) { attend(arguments, band, heads, tile, shared); });
  }

 private:
  /// Tiles go round the SMs and items come longest first, so every other round goes backwards.
  template <class Visit>
  static __device__ void for_each_item(const AttentionOperands& operands, Tile tile, Visit visit) {
    const Band* bands = reinterpret_cast<const Band*>(operands.scratch.as<Byte>() + ScratchLayout::kBands);
#pragma unroll 1
    for (unsigned turn = tile.index;; turn += tile.count) {
      const unsigned items = operands.scratch.as<int>()[ScratchLayout::kBandCount / 4] * kBundles;
      // Or the compiler would keep its reciprocal for the kernel's whole life.
      unsigned sms = gridDim.x;
      asm volatile("" : "+r"(sms));
      const unsigned round = turn / sms;
      if (round * sms >= items) return;
      const unsigned index = round % 2 == 0 ? turn : (2 * round + 1) * sms - 1 - turn;
      if (index < items) visit(Band(bands[index / kBundles]), Heads{index % kBundles});
    }
  }

  static __device__ int first_token(const Band& band, int window) { return max(0, band.first.position - window + 1); }

  /// Columns that the item lacks repeat others.
  static __device__ int row_of(const Band& band, unsigned column) {
    return min(static_cast<int>(column / kBundleHeads), band.rows - 1);
  }
  static __device__ int head_of(Heads heads, unsigned column) {
    return heads.first_head() + min(static_cast<int>(column % kBundleHeads), heads.heads() - 1);
  }

  static __device__ unsigned first_column(unsigned thread) { return thread / 32 % kColumnWarps * 16; }
  static __device__ unsigned own_column(unsigned thread, int i) {
    return first_column(thread) + thread % 32 / 4 + 8 * i;
  }
  static __device__ int first_block(unsigned thread) {
    return thread / 32 < kColumnWarps ? 0 : Variant::kBlocks - kOutputBlocks;
  }

  static __device__ void attend(const Arguments& arguments, const Band& band, Heads heads, StreamingTile& tile,
                                Shared& shared) {
    const AttentionOperands& operands = arguments.operands;
    forget(tile.thread);
    const auto query = [&](unsigned column) {
      const ScratchLayout layout{Variant::layout()};
      const int row = band.first_row + row_of(band, column);
      return reinterpret_cast<const std::uint32_t*>(operands.scratch.as<Byte>() +
                                                    layout.query(operands.rows.size(), row, head_of(heads, column)));
    };
    const std::uint32_t* const queries[2] = {query(own_column(tile.thread, 0)), query(own_column(tile.thread, 1))};
    Flash flash(arguments, {queries, tile.thread, shared}, tile.thread % 32);

    // All of the warp's columns see all of a stage that starts between these two.
    const auto position = [&](unsigned column) { return band.first.position + row_of(band, column); };
    const int first_inner = position(first_column(tile.thread) + 15) - operands.window + 1;
    const int last_inner = position(first_column(tile.thread)) - kStageTokens + 1;
    const unsigned team = first_column(tile.thread) / kTeamColumns * kTeamColumns;
    const int team_end = team < band.rows * kBundleHeads ? position(team + kTeamColumns - 1) + 1 : 0;

    const int start = first_token(band, operands.window) / kLeafTokens * kLeafTokens;
#pragma unroll 1
    for (int token = start; token < band.first.position + band.rows; token += kStageTokens) {
      const Stage stage = tile.acquire();
      const typename Flash::Turn turn{tile.thread >= kStreamingThreads / 2, token == start,
                                      token + kStageTokens >= band.first.position + band.rows};
      if (token >= team_end) {
        turn.take(), turn.give();
      } else {
        const bool is_edge = token < first_inner || token > last_inner;
        if (is_edge) {
          clear_unused(static_cast<Byte*>(stage.data), first_token(band, operands.window) - token,
                       band.first.position + band.rows - token, tile.thread % 32);
        }
        flash.add(stage, turn, first_block(tile.thread), is_edge, operands.window, [&](int i) {
          std::uint32_t thread = tile.thread;
          forget(thread);
          return position(own_column(thread, i)) - token;
        });
      }
      tile.release<kTeamColumns == 16>(stage);
    }
    forget(tile.thread);
    store(arguments, band, heads, flash, tile.thread);
  }

  static __device__ void store(const Arguments& arguments, const Band& band, Heads heads, const Flash& flash,
                               unsigned thread) {
    typename Variant::Output* output = arguments.operands.output.template as<typename Variant::Output>();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const unsigned column = own_column(thread, i);
      const bool exists = column < band.rows * kBundleHeads && column % kBundleHeads < heads.heads();
      const OutputHead<Variant> order(arguments.operands, band.first_row + row_of(band, column),
                                      head_of(heads, column));
      float sink = 0;
      if constexpr (Variant::kSinks) sink = arguments.sinks[head_of(heads, column)] * kLog2E;
      flash.finish(i, sink, [&](unsigned offset, std::uint32_t pair) {
        const unsigned dimension = first_block(thread) * kBlockSide + offset;
        const bool is_padding = Variant::kHeadDim % kBlockSide != 0 && dimension >= Variant::kHeadDim;
        if (exists && !is_padding) *reinterpret_cast<std::uint32_t*>(output + order.index(dimension)) = pair;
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
    // wgmma reads shared memory as the copy engine does.
    if (kTeamColumns > 16) fence_bulk_copies_to_shared();
    __syncwarp();
  }
};

}  // namespace everkernel::detail
