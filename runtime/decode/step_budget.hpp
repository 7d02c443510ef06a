// StepBudget: how many rows of prompts one step has time for. See docs/scheduler.md.
#pragma once

#include "runtime/decode/sizes.hpp"

namespace everkernel::detail {

/// The rows that a sequence has yet to compute before its next token.
struct Backlog {
  int position;
  int rows;
  bool scored = false;
};

class StepBudget {
 public:
  explicit StepBudget(const Sizes& sizes) : sizes_(sizes) {}

  /// Counts a row that the step owes to a running sequence. These come before all other calls.
  void owe(int position);
  /// Someone waits for this step's token, so the gap between tokens limits it.
  void set_busy() { busy_ = true; }

  /// The most rows of the whole step.
  [[nodiscard]] int width() const;
  /// How many of the backlog's first rows there is time for.
  [[nodiscard]] int rows_for(const Backlog& backlog) const;

  /// Counts rows that were not owed.
  void spend(int position, int rows, int scored_rows);
  /// A turn has got all of its input into this one step.
  void note_whole_turn() { has_whole_turn_ = true; }

  /// Whether it takes so long that the host's pause after it would not matter.
  [[nodiscard]] bool is_long() const;

 private:
  [[nodiscard]] double limit_for(const Backlog& backlog) const;
  [[nodiscard]] double seconds_with(const StepLoad& load, const Backlog& backlog, int rows) const;

  const Sizes& sizes_;
  StepLoad owed_;
  StepLoad load_;  // Those too.
  bool busy_ = false;
  bool has_whole_turn_ = false;
};

}  // namespace everkernel::detail
