// A paged cache on the device, beside the reference's plain one that is given the same seeded tokens.
#pragma once

#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "tests/kernels/attention/attention_reference.hpp"

namespace everkernel::test {

using Rows = std::vector<AttentionRow>;

/// An unused row's first page is nowhere.
inline constexpr AttentionRow kUnusedRow{-7, 1 << 30};

/// `count` rows at consecutive positions.
Rows run_of(AttentionRow first, int count);

/// The lists one after the other, then unused rows up to `size`.
Rows joined(const std::vector<Rows>& lists, std::size_t size = 0);

class AttentionTrial {
 public:
  static constexpr int kMostRows = 320;

  /// The cache has room for about `tokens` and starts as NaN. An entry of the page table leads out of the cache until a
  /// row appends to it; then it gets a page, in shuffled order.
  AttentionTrial(const Runtime& runtime, const AttentionSetup& setup, int tokens, int table_entries = 1024);

  Attention description(int rows);

  /// Appends new tokens in these rows, and compares the result with the reference. For a setup with a tree, `parents`
  /// names the row that each hangs from, or -1.
  ::testing::AssertionResult step(const Rows& rows, const std::vector<int>& parents = {});

  /// A step with the promise that each row is of another sequence. No other step may have had as many rows.
  ::testing::AssertionResult step_separately(const Rows& rows);

  /// Runs the rows of the last step again one at a time, and holds them to the same values as that step.
  ::testing::AssertionResult agrees_row_by_row();

  /// Appends new tokens in up to 8 rows with Links::matches_one_row, and compares the bits with those of single rows.
  ::testing::AssertionResult matches_single_rows(const Rows& rows);

  /// A step in which each row sees all rows of its sequence.
  ::testing::AssertionResult step_both_ways(const Rows& rows);

  /// Runs the last step again, and tells whether the bits are the same.
  bool repeats();

  /// Gives a sequence `count` tokens, cheaply and unchecked.
  void fill(AttentionRow first, int count);

  /// Poisons and takes back the pages that the window of `next` has left behind.
  void free_before_window(AttentionRow next);

  /// Gives the entry `to` of the table a copy of the page at `from`.
  void copy_page(int from, int to);

  void expect_guards_intact();

 private:
  using Token = AttentionReference::Token;

  void append(const Rows& rows, const std::vector<int>& parents, int window);
  void submit(const Attention& description);
  void give_page(int entry);
  Guarded& output(int rows);
  [[nodiscard]] Span<void> page(int entry) const;
  [[nodiscard]] int slot(AttentionRow token) const;
  [[nodiscard]] std::size_t output_index(int rows, int row, int column) const;
  [[nodiscard]] std::vector<const Token*> seen_by(int row, const std::vector<int>& parents) const;

  Runtime runtime_;
  AttentionSetup setup_;
  std::mt19937 engine_;
  AttentionReference reference_;
  std::vector<std::int32_t> page_table_;
  std::vector<std::int32_t> free_pages_;
  std::map<int, Token> tokens_;

  // Of the last step.
  bool separate_ = false;
  bool both_ways_ = false;
  Buffer<std::byte> matching_scratch_;  // While a step is to match single rows.
  Rows rows_;
  std::vector<AttentionReference::Row> inputs_;
  std::vector<Expected> expected_;
  Attention submitted_;

  Guarded frequencies_, gains_, sinks_, qkv_, cache_, scratch_;
  std::map<int, Guarded> outputs_;
  Buffer<std::int32_t> page_table_buffer_;
  Buffer<AttentionRow> rows_buffer_;
  Buffer<std::uint32_t> tree_buffer_;
};

}  // namespace everkernel::test
