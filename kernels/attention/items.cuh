// How attention's work is dealt out. An item is one split of one row's context, for one bundle of heads. Which items a
// tile has is fixed; how many pages each covers follows from the row's position.
#pragma once

#include <kernels/attention/arguments.hpp>

namespace everkernel::detail {

template <int kRows, int kHeads, int kKvHeads, int kHeadDim>
struct AttentionItem {
  static constexpr int kBundles = CacheLayout{kHeads, kKvHeads, kHeadDim}.bundles();
  static constexpr int kLeafBytes = 2 * CacheLayout{kHeads, kKvHeads, kHeadDim}.leaf_elements();
  static constexpr int kUnits = kRows * kBundles;
  static constexpr int kStageLeaves = smaller(8, kStageBytes / kLeafBytes);

  // Merging splits costs a trip through memory, so a context stays whole while it fits a few stages.
  static constexpr int kMostWholePages = 4 * kStageLeaves;

  static __device__ int max_splits(Tile tile) {
    return max(1, min(kMaxSplits, min(static_cast<int>(tile.count), kMaxSplitItems) / kUnits));
  }
  static __device__ int count(Tile tile) { return kUnits * max_splits(tile); }

  __device__ explicit AttentionItem(int index)
      : unit(index % kUnits),
        split(index / kUnits),
        row(unit / kBundles),
        kv_head(unit % kBundles / (kBundles / kKvHeads)),
        first_in_group(unit % (kBundles / kKvHeads) * kBundleHeads) {}

  /// Returns whether the item has any pages.
  __device__ bool cover(int position, Tile tile) {
    const int pages = position < 0 ? 0 : position / kPageTokens + 1;
    first_page = 0, end_page = split == 0 ? pages : 0, splits = 1;
    if (pages > kMostWholePages) {
      const int each = max(kStageLeaves, ceil_div(pages, max_splits(tile)));
      first_page = split * each, end_page = min(pages, first_page + each), splits = ceil_div(pages, each);
    }
    return first_page < end_page;
  }

  __device__ int first_head() const { return kv_head * (kHeads / kKvHeads) + first_in_group; }
  __device__ int heads() const { return min(kBundleHeads, kHeads / kKvHeads - first_in_group); }

  int unit;
  int split;
  int row;
  int kv_head;
  int first_in_group;
  int first_page;
  int end_page;
  int splits;
};

}  // namespace everkernel::detail
