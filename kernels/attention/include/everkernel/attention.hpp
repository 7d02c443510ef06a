// Paged grouped-query attention for 1 to 32 rows, with RoPE and the KV append.
#pragma once

#include <everkernel/attention_row.hpp>
#include <everkernel/gemm.hpp>

#include <vector>

namespace everkernel {

struct AttentionShape {
  int heads = 0;
  int kv_heads = 0;                ///< Divides `heads`.
  int head_dim = 0;                ///< Even, and at most 256.
  DataType type = DataType::bf16;  ///< Of the cache and the output: bf16 or fp16.
};

/// The size of one page. Its layout is private, but pages are contiguous and may be copied whole.
std::size_t page_bytes(const AttentionShape& shape);

std::size_t attention_scratch_bytes(const AttentionShape& shape, int rows);

/// Rotates each row's queries and key, appends its key and value to the cache, and attends over its sequence.
/// Rows of one sequence see each other causally. Entries of the page table up to a row's position must name pages of
/// the cache, and no other sequence may be using the page that a row appends to.
struct Attention {
  AttentionShape shape;
  int rows = 1;                        ///< 1 to kMaxRows.
  Span<const float> qkv;               ///< [rows][heads + 2 * kv_heads][head_dim]: queries, keys, values.
  Span<const AttentionRow> sequences;  ///< [rows]
  Span<const std::int32_t> page_table;
  Span<void> cache;   ///< Any number of pages, aligned to 16 bytes. What unused slots hold does not matter.
  Span<void> output;  ///< [rows][heads][head_dim] of shape.type. Unused rows are left alone.
  /// attention_scratch_bytes, zero before the first use and after a failed command. Tasks of one shape may share it,
  /// whatever their rows.
  Span<void> scratch;
  /// [head_dim / 2] radians per position; element i turns with element i + head_dim / 2. Empty for no RoPE.
  Span<const float> rope_frequencies{};
  float scale = 0;  ///< Multiplies the scores; 0 for 1 / sqrt(head_dim).
};

/// The tasks to run in this order: one for a single row, two for more. Throws InvalidArgument.
std::vector<Task> attention(const Attention& description);

}  // namespace everkernel
