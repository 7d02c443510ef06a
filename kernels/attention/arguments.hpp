// The layout of the KV cache, and the arguments of the tasks that use it.
#pragma once

#include <everkernel/attention_row.hpp>
#include <everkernel/tile.hpp>

#include <kernels/common/fragment.hpp>

namespace everkernel::detail {

/// The query heads that share a KV head are the 8 columns of mma's B operand. A larger group takes several bundles.
inline constexpr int kBundleHeads = 8;
/// The most parts that one row's context is split into.
inline constexpr int kMaxSplits = 32;
/// The most (row, bundle, split) triples of a task that splits at all.
inline constexpr int kMaxSplitItems = 256;

/// A page is one leaf for each KV head. A leaf is the keys, as blocks of tokens by dimensions, then the values, as
/// blocks of dimensions by tokens. Dimensions are zero-padded to whole blocks.
struct CacheLayout {
  int heads;
  int kv_heads;
  int head_dim;

  EVERKERNEL_PORTABLE constexpr int blocks() const { return ceil_div(head_dim, kBlockSide); }
  EVERKERNEL_PORTABLE constexpr int padded_dim() const { return blocks() * kBlockSide; }
  EVERKERNEL_PORTABLE constexpr int leaf_elements() const { return 2 * blocks() * kBlockElements; }
  EVERKERNEL_PORTABLE constexpr int group() const { return heads / kv_heads; }
  EVERKERNEL_PORTABLE constexpr int bundles() const { return kv_heads * ceil_div(group(), kBundleHeads); }
  EVERKERNEL_PORTABLE constexpr int bundle_heads() const { return smaller(group(), kBundleHeads); }

  EVERKERNEL_PORTABLE constexpr std::size_t leaf(int page, int kv_head) const {
    return (static_cast<std::size_t>(page) * kv_heads + kv_head) * leaf_elements();
  }

  /// Within a leaf.
  EVERKERNEL_PORTABLE constexpr int index(bool is_value, unsigned token, unsigned dimension) const {
    const unsigned within = dimension % kBlockSide;
    const int block = static_cast<int>(dimension / kBlockSide) + (is_value ? blocks() : 0);
    return block * kBlockElements + (is_value ? fragment_index(within, token) : fragment_index(token, within));
  }

  /// Where a head starts in qkv. Keys follow the queries, and values the keys.
  EVERKERNEL_PORTABLE constexpr int qkv_index(int row, int head) const {
    return (row * (heads + 2 * kv_heads) + head) * head_dim;
  }

  /// The scratch is a count for each item, then for each item and head its output and the log of its weight.
  EVERKERNEL_PORTABLE constexpr int partial_floats() const { return bundle_heads() * (head_dim + 1); }
};
static_assert(kPageTokens == kBlockSide);

struct AttentionArguments {
  In<float> qkv;
  In<float> frequencies;
  Streamed<AttentionRow> rows;
  Streamed<std::int32_t> page_table;
  Streamed<void> cache;
  InOut<void> appended;  // The cache again, if this task appends.
  InOut<void> output;
  InOut<void> scratch;
  float scale;
};

struct AppendArguments {
  In<float> qkv;
  In<float> frequencies;
  In<AttentionRow> rows;
  In<std::int32_t> page_table;
  InOut<void> cache;
};

}  // namespace everkernel::detail
