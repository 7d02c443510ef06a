// Verifier: decides which of a sequence's samples become its tokens. Drafts and lock-step are one mechanism: the
// device computes ahead, and a sample counts once the token before it has proved right and the caller has answered.
#pragma once

#include <array>
#include <exception>
#include <optional>
#include <span>
#include <vector>

#include "runtime/decode/checked_options.hpp"
#include "runtime/decode/draft.hpp"
#include "runtime/decode/step_plan.hpp"

namespace everkernel::detail {

/// What the device made of one logit row.
struct Outcome {
  Token token;
  std::exception_ptr error;
};

/// A function that returns an Outcome gives the sequence's next token, or null if there is none yet.
class Verifier {
 public:
  /// Makes room for verifying a draft of so many tokens, and returns how many tokens a step can give.
  std::size_t reserve(std::size_t draft_tokens);
  /// Forgets all that is under way, when a turn ends.
  void reset();

  /// The tokens that queued steps sample, and that will count.
  [[nodiscard]] int queued_tokens() const { return queued_tokens_; }
  /// Whether logits for the next token exist or are queued, and have not been used yet.
  [[nodiscard]] bool has_pending() const { return pending_ != Pending::none; }
  [[nodiscard]] bool has_answer() const { return answer_.has_value(); }
  [[nodiscard]] bool waits_for_answer(LockStep mode) const;

  // The latest step that has logits of the sequence, unless that is chained: then the one before.
  [[nodiscard]] std::uint64_t step() const { return rows_.step; }
  /// The one that serves the next token.
  [[nodiscard]] int logit_row() const { return rows_.first + rows_.accepted; }
  [[nodiscard]] bool has_drafted_rows() const { return rows_.accepted < rows_.drafted; }
  /// Those of them that no token has been compared with yet.
  [[nodiscard]] int open_drafts() const { return rows_.drafted - rows_.accepted; }
  /// The same, while the token that the first is to be compared with is on its way.
  [[nodiscard]] int queued_drafts() const { return queued_tokens_ > 0 ? open_drafts() : 0; }
  [[nodiscard]] bool is_drafters() const { return rows_.is_drafters; }
  /// Whether one more step has rows of it, which wait behind these.
  [[nodiscard]] bool is_chained() const { return chained_.has_value(); }
  [[nodiscard]] std::span<const std::int32_t> drafted() const { return std::span(rows_.draft).first(rows_.drafted); }
  [[nodiscard]] std::span<const float> logits() const { return outcomes_[rows_.accepted].token.logits; }
  [[nodiscard]] std::span<const std::uint32_t> answer_mask() const { return answer_mask_; }

  void propose(std::span<const std::int32_t> draft) { draft_.propose(draft); }
  /// The caller's draft, or else one that is looked up in `ids`.
  std::span<const std::int32_t> draft(std::span<const std::int32_t> ids, int speculate);

  /// Gives logit rows to a range of `plan` that ends with the sequence's last token and then with `draft`.
  void plan_logits(const StepPlan& plan, RowRange& range, std::span<const std::int32_t> draft,
                   const CheckedOptions& options);
  /// Makes the range sample the pending logits, as the Answer asks.
  void plan_pending_sample(RowRange& range);
  /// The pending logits are lost, and the rows of the draft with them.
  void discard_pending();

  /// The sequence must wait for an Answer. A token that needs no sample is returned as it is.
  Outcome* answer(const Answer& answer, const CheckedOptions& options);
  /// Answers a pending sample with an empty Answer.
  Outcome* take_pending();

  /// Keeps the result of a range. If it runs out of memory, call it again.
  void store(const StepPlan& plan, const RowRange& range, const RangeResult& result);
  /// After `store`.
  Outcome* complete(const StepPlan& plan, const RowRange& range);

  enum class Verdict : std::uint8_t { no_draft, right, wrong };
  /// The sequence has grown by `id`. Tells whether a drafted row had that token.
  Verdict follow(std::int32_t id);
  /// After all tokens of a completed range: the chained rows, if any, are the next.
  void move_on();

 private:
  enum class Pending : std::uint8_t {
    none,
    logits,
    sample,  ///< They are sampled too, on the guess that the Answer will be empty.
  };

  /// For the next token, and for the one after each drafted token.
  struct LogitRows {
    std::uint64_t step = 0;
    int first = 0;
    int drafted = 0;
    int accepted = 0;
    bool completed = false;
    bool all_sampled = false;
    bool is_drafters = false;
    int moved_back = 0;  ///< From where they were planned.
    std::array<std::int32_t, kMaxDraftTokens> draft{};
  };

  /// A pending sample that was taken before its step had completed.
  struct Taken {
    std::uint64_t step;
    int outcome;
  };

  void plan_sample(RowRange& range);

  Draft draft_;
  LogitRows rows_;
  std::optional<LogitRows> chained_;
  std::vector<Outcome> outcomes_;  // Of the logit rows that completed last.
  Outcome forced_;
  Pending pending_ = Pending::none;
  std::optional<Taken> taken_;
  int queued_tokens_ = 0;
  std::optional<Steering> answer_;  // One that no sample has used yet.
  std::vector<std::uint32_t> answer_mask_;
  bool last_answer_was_empty_ = true;
};

}  // namespace everkernel::detail
