// The arguments of the attention tasks, and what their host and device halves agree on.
#pragma once

#include <everkernel/hand_off.hpp>
#include <everkernel/tile.hpp>

#include <kernels/attention/cache_layout.hpp>

namespace everkernel::detail {

inline constexpr int kMaxAttentionRows = 65536;
/// The most parts that one context is split into.
inline constexpr int kMaxSplits = 32;
/// The most parts that the split contexts of one task have together.
inline constexpr int kMaxPartials = 256;
/// The window of a task that has none.
inline constexpr int kNoWindow = 1 << 30;

/// What a variant is compiled with, as bits.
enum AttentionFeature : std::uint8_t {
  kNormFeature = 1,
  kSinksFeature = 2,
  kCapFeature = 4,
  kTreeFeature = 8,
  kBothWaysFeature = 64
};
inline constexpr int kRareFeatures = kSinksFeature | kCapFeature | kTreeFeature | kBothWaysFeature;

/// Queries that share a stream of keys are the columns of an item: a bundle of the heads of one KV head, for each of a
/// band of rows at consecutive positions.
struct Packing {
  int most_columns;
  int group;
  int kv_heads;

  EVERKERNEL_PORTABLE constexpr int bundle_heads() const { return smaller(group, most_columns); }
  EVERKERNEL_PORTABLE constexpr int bundles() const { return kv_heads * ceil_div(group, most_columns); }
  EVERKERNEL_PORTABLE constexpr int band_rows() const { return most_columns / bundle_heads(); }
};

EVERKERNEL_PORTABLE constexpr Packing decode_packing(const CacheLayout& layout) {
  return {layout.head_dim > 128 ? 16 : 32, layout.group(), layout.kv_heads};
}

/// A single row's task has a tile for each split that a bundle can have.
EVERKERNEL_PORTABLE constexpr int one_row_tiles(const CacheLayout& layout, int sms) {
  const int bundles = decode_packing(layout).bundles();
  return larger(1, smaller(sms / bundles, kMaxSplits)) * bundles;
}

/// Its bands are single rows.
EVERKERNEL_PORTABLE constexpr Packing separate_packing(const CacheLayout& layout) {
  return {8, layout.group(), layout.kv_heads};
}

EVERKERNEL_PORTABLE constexpr Packing prefill_packing(const CacheLayout& layout) {
  if (layout.is_sliced()) return {32, layout.group(), layout.kv_heads};
  return {layout.head_dim > 128 ? 64 : 128, layout.group(), layout.kv_heads};
}

/// The most partials that the columns of sliced heads have together.
inline constexpr int kMaxSlicedPartials = 1024;

/// The splits of each context, for sliced heads: a power of two. Leaf i belongs to split i % splits.
EVERKERNEL_PORTABLE constexpr int sliced_splits(const CacheLayout& layout, int rows) {
  int splits = kMaxSplits;
  while (splits > 1 && splits * rows * layout.heads > kMaxSlicedPartials) splits /= 2;
  return splits;
}

/// The scales may overshoot kStageBytes, for which a task asks through kStageCapacity.
EVERKERNEL_PORTABLE constexpr int stage_leaves(const CacheLayout& layout) {
  return smaller(8, kStageBytes / (2 * layout.half_bytes()));
}

/// Merging splits costs a trip through memory, so a context stays whole while it fits a few stages.
EVERKERNEL_PORTABLE constexpr int most_whole_leaves(const CacheLayout& layout) { return 4 * stage_leaves(layout); }

EVERKERNEL_PORTABLE constexpr bool continues(AttentionRow before, AttentionRow row) {
  return row.position > 0 && before.position == row.position - 1 && before.first_page == row.first_page;
}

/// Rows of one sequence at consecutive positions.
struct alignas(16) Band {
  int first_row;
  int rows;
  AttentionRow first;
};

/// The scratch starts with a count for each partial, which stays zero between tasks. What follows is either the
/// partials of split contexts, or what the append leaves for the prefill. Sliced heads have the latter, and then
/// partials of their own.
struct ScratchLayout {
  CacheLayout cache;

  static constexpr std::size_t kPartials = kMaxPartials * 4;
  /// For one column of one partial: its sums, then its peak and weight.
  EVERKERNEL_PORTABLE constexpr int column_floats() const { return cache.padded_dim() + 4; }
  EVERKERNEL_PORTABLE constexpr int partial_floats() const {
    return decode_packing(cache).most_columns * column_floats();
  }
  EVERKERNEL_PORTABLE constexpr std::size_t decode_bytes() const {
    return kPartials + sizeof(float) * kMaxPartials * partial_floats();
  }

  static constexpr std::size_t kBandCount = kPartials;
  static constexpr std::size_t kBands = kBandCount + sizeof(Band);
  /// A query is padded_dim 16-bit numbers. Those of one KV head follow each other, row after row.
  EVERKERNEL_PORTABLE constexpr std::size_t query(std::size_t rows, std::size_t row, int head) const {
    const std::size_t index = (head / cache.group() * rows + row) * cache.group() + head % cache.group();
    return kBands + rows * sizeof(Band) + index * 2 * cache.padded_dim();
  }

  /// A column's partials follow each other, split after split.
  EVERKERNEL_PORTABLE constexpr std::size_t sliced_partials(int rows, int row, int head, int splits) const {
    return query(rows, 0, cache.heads) + sizeof(float) * column_floats() * ((row * cache.heads + head) * splits);
  }
};

struct AttentionOperands {
  Handed<float> qkv;
  In<float> frequencies;
  In<float> gains;
  Streamed<AttentionRow> rows;
  Streamed<std::int32_t> page_table;
  Streamed<void> cache;
  InOut<void> appended;  // The cache again, if this task appends.
  InOut<void> output;
  InOut<void> scratch;
  float scale;
  float norm_epsilon;
  std::int32_t window;
  bool tiled_output;
  bool hands_off;
};

/// These fit among the arguments that the kernel keeps in shared memory.
struct AttentionArguments {
  AttentionOperands operands;
};

/// For a variant with any of kRareFeatures.
struct RareAttentionArguments {
  AttentionOperands operands;
  In<float> sinks;
  Streamed<std::uint32_t> tree;
  float soft_cap;
  bool both_ways;
};

}  // namespace everkernel::detail
