// Paged attention. The loader streams an item's leaves, and the warps take them in turn.
#pragma once

#include <kernels/attention/items.cuh>
#include <kernels/attention/merge.cuh>
#include <kernels/attention/rope.cuh>

namespace everkernel::detail {

template <class T, int kRows, int kHeads, int kKvHeads, int kHeadDim>
struct PagedAttention {
  using Arguments = AttentionArguments;
  using Item = AttentionItem<kRows, kHeads, kKvHeads, kHeadDim>;
  using Merge = AttentionMerge<T, kHeads, kKvHeads, kHeadDim>;

  static __device__ constexpr CacheLayout layout() { return {kHeads, kKvHeads, kHeadDim}; }
  static constexpr int kWarps = kStreamingThreads / 32;
  static constexpr int kBlocks = layout().blocks();
  static constexpr int kPadded = layout().padded_dim();
  static constexpr int kQueries = layout().bundle_heads();

  // A single row depends on no other, so its key and value need no task of their own.
  static constexpr bool kAppends = kRows == 1;
  static constexpr int kVectors = kQueries + (kAppends ? 2 : 0);

  struct Shared {
    alignas(16) T vectors[kVectors][kPadded + 8];  // The queries, the key and the value.
    typename Merge::Shared merge;
  };

  /// A stage's note is the page of its last leaf.
  static __device__ void load(const Arguments& arguments, LoadingTile& tile) {
#pragma unroll 1
    for (int index = tile.index; index < Item::count(tile); index += tile.count) {
      Item item(index);
      const AttentionRow row = arguments.rows[item.row];
      if (!item.cover(row.position, tile)) continue;
      int pages = 0;
#pragma unroll 1
      for (int i = 0; item.first_page + i < item.end_page; ++i) {
        const int ahead = item.first_page + i + lane();
        if (i % 32 == 0 && ahead < item.end_page) pages = arguments.page_table[row.first_page + ahead];
        const int page = __shfl_sync(0xFFFFFFFF, pages, i % 32);
        tile.copy(arguments.cache.as<const T>() + layout().leaf(page, item.kv_head), Item::kLeafBytes);
        if ((i + 1) % Item::kStageLeaves == 0 || item.first_page + i + 1 == item.end_page) tile.commit(page);
      }
    }
  }

  static __device__ void run(const Arguments& arguments, StreamingTile& tile, Shared& shared) {
#pragma unroll 1
    for (int index = tile.index; index < Item::count(tile); index += tile.count) {
      Item item(index);
      const int position = arguments.rows[item.row].position;
      if (!prepare_vectors(arguments, item, position, tile, shared)) continue;

      uint2 queries[kBlocks];
      const int head = tile.thread % 32 / 4;
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        const auto* words =
            reinterpret_cast<const std::uint32_t*>(&shared.vectors[min(head, kQueries - 1)][block * kBlockSide]);
        queries[block] = {words[tile.thread % 4], words[tile.thread % 4 + 4]};
      }

      RunningAttention<T, kBlocks> running;
      constexpr float kLog2E = 1.44269504F;
      const float scale = arguments.scale * kLog2E;
#pragma unroll 1
      for (int first = item.first_page; first < item.end_page; first += Item::kStageLeaves) {
        const Stage stage = tile.acquire();
        const int mine = (tile.thread / 32 - (first - item.first_page)) % kWarps;
        if (mine < Item::kStageLeaves && first + mine < item.end_page) {
          T* leaf = static_cast<T*>(stage.data) + mine * layout().leaf_elements();
          const int tokens = position + 1 - (first + mine) * kPageTokens;
          if (kAppends && tokens <= kPageTokens)
            append(arguments, item, stage, leaf, tokens - 1, tile.thread % 32, shared);
          running.add(reinterpret_cast<const uint4*>(leaf), queries, tokens, scale, tile.thread % 32);
        }
        tile.release(stage);
      }
      Merge::finish(arguments, item, running, tile, shared.merge);
    }
  }

  /// Rotates the item's vectors into shared memory. Returns whether the item has any pages.
  static __device__ bool prepare_vectors(const Arguments& arguments, Item& item, int position, StreamingTile& tile,
                                         Shared& shared) {
    constexpr int kEach = ceil_div(kVectors * kPadded, kStreamingThreads);
    RopeElement<kHeadDim> elements[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int at = tile.thread + i * kStreamingThreads, vector = at / kPadded;
      if (vector >= kVectors || at % kPadded >= kHeadDim) continue;
      const int head = vector < kQueries ? item.first_head() + min(vector, item.heads() - 1)
                                         : kHeads + (vector - kQueries) * kKvHeads + item.kv_head;
      elements[i] = {Activations<const float>(arguments.qkv), layout().qkv_index(item.row, head), at % kPadded,
                     arguments.frequencies, vector <= kQueries};
    }
    // Even for an idle item, or the compiler would hold the loads above back until the position has come.
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int at = tile.thread + i * kStreamingThreads;
      if (at / kPadded < kVectors) shared.vectors[at / kPadded][at % kPadded] = T(elements[i].at(position));
    }
    tile.sync();
    return item.cover(position, tile);
  }

  /// One warp puts the new token into its loaded copy of the last leaf, and into the cache.
  static __device__ void append(const Arguments& arguments, const Item& item, const Stage& stage, T* leaf, int token,
                                int lane, const Shared& shared) {
    T* cached = arguments.appended.as<T>() + layout().leaf(stage.note, item.kv_head);
#pragma unroll
    for (int at = lane, i = 0; i < kBlocks; ++i, at += 32) {
      const int index = layout().index(at >= kPadded, token, at % kPadded);
      leaf[index] = shared.vectors[(kVectors - 2) + at / kPadded][at % kPadded];
      if (stage.valid && item.first_in_group == 0) cached[index] = leaf[index];
    }
    __syncwarp();
  }
};

}  // namespace everkernel::detail
