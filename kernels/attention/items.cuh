// How the work of up to 32 rows is dealt out. An item is one split of one band's context, for one bundle of heads.
// Every warp, the loader too, derives the same items from the rows; lane i looks after row i.
#pragma once

#include <kernels/attention/variant.cuh>

namespace everkernel::detail {

/// The cached tokens that an item reads, and how many items share its band's.
struct TokenRange {
  int begin;  // Of the whole band.
  int end;
  int first_leaf;
  int end_leaf;
  int splits;  // An item whose own split is not among these has nothing to do.
};

template <class Variant, bool kOneRow>
class DecodePlan {
 public:
  static constexpr int kBundleHeads = decode_packing(Variant::layout()).bundle_heads();
  static constexpr int kBundles = decode_packing(Variant::layout()).bundles();
  static constexpr int kBandRows = kOneRow ? 1 : decode_packing(Variant::layout()).band_rows();
  static constexpr int kMostColumns = kBundleHeads * kBandRows;

  /// For a single row, all but `depth` and `first` is known before the row has been read.
  struct Item {
    Bundle<Variant, kBundleHeads> bundle;
    int split;
    int first_row;
    int rows;
    AttentionRow first;
    std::uint32_t fresh;  // The rows of this sequence that the band may see. Their slots in the cache are stale.
    std::uint32_t shown;  // The rows that the tree lets this lane's row see.
    int depth;            // The position of this lane's row along its own branch.
    int first_partial;

    __device__ int columns() const { return rows * kBundleHeads; }
    __device__ int row_of(unsigned column) const { return kOneRow ? 0 : first_row + column / kBundleHeads; }
    __device__ bool has_row(int row) const { return static_cast<unsigned>(row - first_row) < rows; }
  };

  __device__ DecodePlan(const typename Variant::Arguments& arguments, Tile tile, int lane)
      : lane_(lane),
        window_(arguments.operands.window),
        shares_(min(tile.count, static_cast<unsigned>(kMaxPartials)) / kBundles) {
    const AttentionOperands& operands = arguments.operands;
    if constexpr (kOneRow) {
      row_ = operands.rows[0];
    } else {
      const int rows = operands.rows.size();
      row_ = operands.rows[min(lane, rows - 1)];
      if constexpr (Variant::kTree) tree_ = arguments.tree[min(lane, rows - 1)];
      if (lane >= rows) row_.position = -1;
      find_bands();
    }
  }

  /// Not for a single row, whose task has a tile for each item.
  __device__ int items() const { return pieces_ * kBundles; }
  __device__ AttentionRow row() const { return row_; }

  /// The value that the lane of `row` has.
  template <class T>
  static __device__ T of_row(T value, int row) {
    return kOneRow ? value : __shfl_sync(kAllLanes, value, row);
  }

  __device__ Item item(unsigned index) const {
    const int piece = index / kBundles;
    Item item{{index % kBundles}, piece, 0, 1, row_, 1, ~0U, row_.position, 0};
    if constexpr (!kOneRow) {
      const int row = item.first_row = 31 - __clz(__ballot_sync(kAllLanes, splits_ > 0 && first_piece_ <= piece));
      item.split = piece - of_row(first_piece_, row);
      item.first_partial = of_row(first_share_, row) * kBundles;
      item.rows = __ffs((bounds_ >> 1 | 1U << 31) >> row);
      item.first = {of_row(row_.position, row), of_row(row_.first_page, row)};

      const bool belongs = row_.position >= 0 && row_.first_page == item.first.first_page;
      item.fresh =
          __ballot_sync(kAllLanes, belongs && (Variant::kBothWays || row_.position < item.first.position + item.rows));
      if constexpr (Variant::kTree) {
        item.shown = tree_ | ~0U << lane_;
        item.depth -= __popc(__ballot_sync(kAllLanes, belongs) & ~item.shown);
      }
    }
    item.first_partial += item.bundle.index;
    return item;
  }

  __device__ int splits(const Item& item) const {
    if constexpr (kOneRow) return row_.position < 0 ? 0 : splits_for(leaves(), shares_);
    return of_row(splits_, item.first_row);
  }

  __device__ TokenRange range(const Item& item) const {
    int least = item.first.position;
    if constexpr (Variant::kTree) {
      least = __reduce_min_sync(kAllLanes, item.has_row(lane_) ? item.depth : least);
    }
    const int begin = max(0, least - window_ + 1), end = item.first.position;
    TokenRange range{begin, end, begin >> 4, (end + kLeafTokens - 1) >> 4, splits(item)};
    if (range.splits > 1) {
      const unsigned leaves = range.end_leaf - range.first_leaf;
      range.end_leaf = range.first_leaf + leaves * (item.split + 1) / range.splits;
      range.first_leaf += leaves * item.split / range.splits;
    }
    return range;
  }

 private:
  static constexpr int kMostWholeLeaves = most_whole_leaves(Variant::layout());

  /// About as many as this lane's row reads.
  __device__ int leaves() const { return (min(row_.position, window_) + kLeafTokens - 1) >> 4; }

  static __device__ int splits_for(int leaves, int shares) {
    if (leaves <= kMostWholeLeaves) return 1;
    return max(1, min(min(shares, kMaxSplits), ceil_div(leaves, Variant::kStageLeaves)));
  }

  __device__ void find_bands() {
    const AttentionRow before{__shfl_up_sync(kAllLanes, row_.position, 1),
                              __shfl_up_sync(kAllLanes, row_.first_page, 1)};
    const std::uint32_t breaks = __ballot_sync(kAllLanes, !continues(before, row_));
    const unsigned place_in_run = __clz(breaks << (31 - lane_));
    const bool leads = row_.position >= 0 && place_in_run % kBandRows == 0;
    const std::uint32_t leaders = __ballot_sync(kAllLanes, leads);
    bounds_ = breaks | leaders;
    splits_ = leads, first_piece_ = __popc(leaders & ~(~0U << lane_)), pieces_ = __popc(leaders);

    const int own = leads ? leaves() : 0;
    if (!__any_sync(kAllLanes, own > kMostWholeLeaves)) return;
    // The tiles are shared out by length. Rounding the running total gives none away twice.
    const int so_far = sum_up_to_lane(own, lane_);
    const float rate = __fdividef(shares_, __shfl_sync(kAllLanes, so_far, 31));
    first_share_ = __float2int_rn((so_far - own) * rate);
    if (leads) splits_ = splits_for(own, __float2int_rn(so_far * rate) - first_share_);
    const int end_piece = sum_up_to_lane(splits_, lane_);
    first_piece_ = end_piece - splits_, pieces_ = __shfl_sync(kAllLanes, end_piece, 31);
  }

  int lane_;
  int window_;
  int shares_;      // How many splits the tiles could take at once, for each bundle.
  int pieces_ = 0;  // The splits of all bands.
  AttentionRow row_;
  std::uint32_t tree_ = 0;
  std::uint32_t bounds_ = 0;  // The rows that are not in the band of the row before.

  // Of the band that this lane's row leads.
  int splits_ = 0;
  int first_piece_ = 0;
  int first_share_ = 0;
};
static_assert(kLeafTokens == 1 << 4);

}  // namespace everkernel::detail
