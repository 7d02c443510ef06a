#include "runtime/decode/verifier.hpp"

#include <everkernel/sampling.hpp>

#include <fmt/core.h>

#include <algorithm>
#include <utility>

namespace everkernel::detail {
namespace {

void store_sample(const SamplingResult& result, int position, Outcome& outcome) {
  outcome.error = nullptr;
  if (result.error != SamplingError::none) {
    outcome.error = std::make_exception_ptr(
        Error(fmt::format("No token can be chosen for position {}. {}", position, describe(result.error))));
  }
  outcome.token.id = result.token;
  outcome.token.log_probability = result.log_probability;
  outcome.token.top.assign(result.top, result.top + result.top_count);
}

void store_row(std::span<const float> table, int row, int rows, std::vector<float>& to) {
  if (table.empty()) return;
  const std::size_t width = table.size() / rows;
  const std::span values = table.subspan(row * width, width);
  to.assign(values.begin(), values.end());
}

}  // namespace

std::size_t Verifier::reserve(std::size_t draft_tokens) {
  const std::size_t verified = std::min<std::size_t>(draft_tokens, kMaxDraftTokens);
  draft_.reserve(static_cast<int>(verified));
  outcomes_.resize(std::max(outcomes_.size(), 1 + verified));
  return outcomes_.size();
}

void Verifier::reset() {
  discard_pending();
  draft_.clear();
  chained_.reset();
  taken_.reset();
  queued_tokens_ = 0;
  answer_.reset();
  last_answer_was_empty_ = true;
}

bool Verifier::waits_for_answer(LockStep mode) const {
  if (mode == LockStep::off || answer_ || queued_tokens_ > 0) return false;
  return mode == LockStep::tokens || (has_pending() && rows_.completed);
}

std::span<const std::int32_t> Verifier::draft(std::span<const std::int32_t> ids, int speculate) {
  draft_.look_up(ids, speculate);
  return draft_.tokens();
}

void Verifier::plan_logits(const StepPlan& plan, RowRange& range, std::span<const std::int32_t> draft,
                           const CheckedOptions& options) {
  // A sample counts its token for the penalties, which could not be taken back if it were made in vain.
  const bool guesses = last_answer_was_empty_ && !options.sampling.use_counts;
  const bool is_chained = queued_tokens_ > 0 && (has_drafted_rows() || !draft.empty());
  LogitRows& rows = is_chained ? chained_.emplace(LogitRows{}) : rows_;
  rows = {.step = plan.step,
          .first = plan.logit_rows,
          .drafted = static_cast<int>(draft.size()),
          .all_sampled = guesses,
          .is_drafters = range.drafter_tokens > 0};
  std::ranges::copy(draft, rows.draft.begin());

  if (options.lock_step == LockStep::off || answer_) {
    plan_sample(range);
  } else {
    range.role = Role::pending;
    pending_ = guesses ? Pending::sample : Pending::logits;
  }
  range.first_logit_row = rows.first;
  range.logit_rows = 1 + rows.drafted;
  if (guesses) range.samples = range.logit_rows;
}

void Verifier::plan_pending_sample(RowRange& range) {
  pending_ = Pending::none;
  range.first_logit_row = logit_row();
  range.logit_rows = 1;
  range.outcome = rows_.accepted;
  plan_sample(range);
}

// The Answer is used up by the sample that it steers.
void Verifier::plan_sample(RowRange& range) {
  range.role = Role::sample;
  range.samples = 1;
  range.steering = std::exchange(answer_, std::nullopt).value_or(Steering{});
  ++queued_tokens_;
}

void Verifier::discard_pending() {
  pending_ = Pending::none;
  rows_.drafted = rows_.accepted;
}

Outcome* Verifier::answer(const Answer& answer, const CheckedOptions& options) {
  answer_mask_.assign(answer.allowed.begin(), answer.allowed.end());
  last_answer_was_empty_ = !answer.token && answer.allowed.empty();

  // A turn's first token must not come before its scores, least of all if it ends the turn.
  if (answer.token && !options.reports() && !options.sampling.use_counts && !options.score_prompt) {
    // The device has nothing to add to this token, so it is input like any other.
    pending_ = Pending::none;
    forced_.token.id = *answer.token;
    return &forced_;
  }
  if (last_answer_was_empty_ && has_pending()) return take_pending();
  if (!options.allowed.empty()) {
    for (std::size_t i = 0; i < answer_mask_.size(); ++i) answer_mask_[i] &= options.allowed[i];
  }
  answer_ = {.forced_token = answer.token.value_or(-1), .masked = !answer.allowed.empty()};
  return nullptr;
}

Outcome* Verifier::take_pending() {
  if (pending_ == Pending::logits) answer_ = Steering{};
  if (pending_ != Pending::sample) return nullptr;
  pending_ = Pending::none;
  if (rows_.completed) return &outcomes_[rows_.accepted];
  taken_ = {rows_.step, rows_.accepted};
  ++queued_tokens_;
  return nullptr;
}

void Verifier::store(const StepPlan& plan, const RowRange& range, const RangeResult& result) {
  const bool is_latest = plan.forward && rows_.step == plan.step;
  if (is_latest) std::ranges::copy(result.drafts, rows_.draft.begin());
  const int end = range.position + range.rows - (is_latest ? rows_.moved_back : 0);
  for (int row = 0; row < range.logit_rows; ++row) {
    Outcome& outcome = outcomes_[range.outcome + row];
    const int position = end - range.logit_rows + row + 1;
    if (row < range.samples) store_sample(result.samples[row], position, outcome);
    store_row(result.logits, row, range.logit_rows, outcome.token.logits);
    store_row(result.hidden, row, range.logit_rows, outcome.token.hidden);
  }
}

Outcome* Verifier::complete(const StepPlan& plan, const RowRange& range) {
  if (plan.forward && rows_.step == plan.step) rows_.completed = true;
  const bool was_taken = plan.forward && taken_ && taken_->step == plan.step;
  if (!was_taken && range.role != Role::sample) return nullptr;
  --queued_tokens_;
  return &outcomes_[was_taken ? std::exchange(taken_, std::nullopt)->outcome : range.outcome];
}

// A sample depends on the logits, the seed and the position alone. So behind a drafted token that equals the one
// sampled, the step has computed just what the next step would have.
Verifier::Verdict Verifier::follow(std::int32_t id) {
  draft_.follow(id);
  if (!has_drafted_rows()) return Verdict::no_draft;
  if (rows_.draft[rows_.accepted] != id) {
    if (chained_) chained_->moved_back = open_drafts();
    discard_pending();
    return Verdict::wrong;
  }
  ++rows_.accepted;
  pending_ = rows_.all_sampled ? Pending::sample : Pending::logits;
  return Verdict::right;
}

void Verifier::move_on() {
  if (chained_) rows_ = *std::exchange(chained_, std::nullopt);
}

}  // namespace everkernel::detail
