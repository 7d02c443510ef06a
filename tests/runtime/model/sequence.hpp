// Takes one sequence through Model::forward.
#pragma once

#include <everkernel/model.hpp>

#include <span>

#include "tests/support/numeric.hpp"

namespace everkernel::test {

class Sequence {
 public:
  static constexpr int kPages = 5;

  explicit Sequence(const Model& model);

  /// The step over this sequence's buffers, and the buffer of its tokens.
  [[nodiscard]] ForwardStep step(int rows) const;
  [[nodiscard]] Span<std::int32_t> tokens() const { return tokens_; }

  /// Readies the buffers for the next tokens.
  void stage(std::span<const std::int32_t> tokens);

  /// Runs one step, adds its rows to the outputs, and fails the test if it wrote any other row.
  void feed(std::span<const std::int32_t> tokens);

  Values logits;
  Values final_hidden;

 private:
  /// Compiles a step of one row, and one of kMaxRows rows of which only some are live.
  void compile();

  Model model_;
  Runtime runtime_;
  Buffer<std::int32_t> tokens_, live_rows_, page_table_;
  Buffer<AttentionRow> rows_;
  Guarded hidden_, cache_, workspace_, logits_, final_hidden_;
  std::vector<Program> programs_;
  int length_ = 0;
};

}  // namespace everkernel::test
