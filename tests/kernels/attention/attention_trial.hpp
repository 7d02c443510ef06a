// A paged cache on the device, beside a plain one in double precision that is given the same seeded tokens.
#pragma once

#include <everkernel/attention.hpp>

#include <map>

#include "tests/support/numeric.hpp"

namespace everkernel::test {

class AttentionTrial {
 public:
  /// The page table names each page once, in shuffled order, and the cache starts as NaN.
  AttentionTrial(const Runtime& runtime, const AttentionShape& shape, int pages, bool rope, float scale = 0);

  [[nodiscard]] Attention description(int rows) const;

  /// Appends new tokens in these rows, and compares the result with the reference.
  ::testing::AssertionResult step(const std::vector<AttentionRow>& rows);

  /// Gives the sequence that starts at `first_page` this many tokens, cheaply: each page as a sequence of its own.
  void fill(int first_page, int tokens);

  /// Runs the last step again, and tells whether the bits are the same.
  bool repeats();

  /// Copies the page at one entry of the table to the page at another.
  void copy_page(int from, int to);

 private:
  struct Token {
    Values keys;
    Values values;
  };

  void append(const std::vector<AttentionRow>& rows);
  void submit();
  [[nodiscard]] int slot(int first_page, int position) const;
  [[nodiscard]] Values head(int row, int index, bool rotate) const;
  [[nodiscard]] std::vector<Expected> attend(int row, int query_head) const;

  Runtime runtime_;
  AttentionShape shape_;
  float scale_;
  std::mt19937 engine_;
  Values frequencies_;
  std::vector<std::int32_t> page_table_;
  std::map<int, Token> tokens_;
  std::vector<AttentionRow> rows_;
  Values qkv_;
  Guarded frequencies_buffer_, qkv_buffer_, cache_buffer_, scratch_buffer_, output_buffer_;
  Buffer<std::int32_t> page_table_buffer_;
  Buffer<AttentionRow> rows_buffer_;
};

}  // namespace everkernel::test
