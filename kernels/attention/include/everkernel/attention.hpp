// Paged grouped-query attention, with RoPE and the KV append. docs/attention.md has the details.
#pragma once

#include <everkernel/attention_row.hpp>
#include <everkernel/gemm.hpp>

#include <vector>

namespace everkernel {

struct AttentionShape {
  int heads = 0;
  int kv_heads = 0;                ///< Divides `heads`.
  int head_dim = 0;                ///< Even, up to 256. With up to 64 heads, also 320, 384, 448 or 512.
  DataType type = DataType::bf16;  ///< Of the output: bf16 or fp16.
  int page_tokens = kPageTokens;   ///< A multiple of 16, up to 128.
  KvType kv_type = KvType::same;
};

/// The size of one page. Its layout is private, but pages are contiguous and may be copied whole.
std::size_t page_bytes(const AttentionShape& shape);

/// Enough for up to `rows` rows.
std::size_t attention_scratch_bytes(const AttentionShape& shape, int rows);

/// Rotates each row's queries and key, appends its key and value to the cache, and attends over its sequence.
/// Rows with the same `first_page` are one sequence and see each other causally; neighbouring rows at consecutive
/// positions also share their reads. Entries of the page table from a row's window up to its position must name pages
/// of the cache, and no other sequence may be using the page that a row appends to.
struct Attention {
  AttentionShape shape;
  int rows = 1;  ///< 1 to 65536.
  /// [rows][heads + 2 * kv_heads][head_dim]: queries, keys, values. Beyond kMaxRows rows, or with heads above 256,
  /// aligned to 16 bytes.
  Span<const float> qkv;
  Span<const AttentionRow> sequences;  ///< [rows]
  Span<const std::int32_t> page_table;
  Span<void> cache;  ///< Any number of pages, aligned to 16 bytes. What unused slots hold does not matter.
  /// [rows][heads][head_dim] of shape.type. Unused rows are left alone. In those two cases, aligned to 4 bytes.
  Span<void> output;
  /// attention_scratch_bytes, zero before the first use and after a failed command. Tasks of one shape may share it,
  /// whatever their rows.
  Span<void> scratch;
  /// [head_dim / 2] radians per position; element i turns with element i + head_dim / 2. Empty for no RoPE.
  Span<const float> rope_frequencies{};
  float scale = 0;  ///< Multiplies the scores; 0 for 1 / sqrt(head_dim).
  /// A row sees only this many tokens, its own included, and pages before them are not read. 0 for no limit.
  int window = 0;
  float soft_cap = 0;  ///< Scaled scores become soft_cap * tanh(score / soft_cap). 0 for no cap.
  /// [heads]: one more score in each head's softmax, for a token whose value is zero.
  Span<const float> sinks{};
  /// [2][head_dim]: the gains of an RMSNorm over each query, then those for each key. It comes before RoPE.
  Span<const float> qk_norm{};
  float norm_epsilon = 1e-6F;
  /// [rows], for up to kMaxRows rows: bit j of word i says whether row i may see row j, an earlier row of its sequence.
  /// A row's `position` is then only its slot in the cache: for RoPE and the window, it does not count those that the
  /// row may not see. Not for heads above 256.
  Span<const std::uint32_t> tree_mask{};
  /// A promise that no two rows are of one sequence, which makes many rows quicker. `qkv` and `output` are then aligned
  /// as beyond kMaxRows rows. From 9 rows on no context is then split among SMs.
  bool separate_rows = false;
  /// For up to kMaxRows rows: each also sees the later rows of its sequence, which must follow without a gap.
  bool both_ways = false;
};

/// The tasks to run in this order: one for up to kMaxRows rows, and up to two for more. Heads above 256 take two or
/// three. Throws InvalidArgument.
std::vector<Task> attention(const Attention& description);

}  // namespace everkernel
