#include "runtime/decode/step_budget.hpp"

#include <algorithm>
#include <limits>

namespace everkernel::detail {
namespace {

constexpr double kUsualGapSeconds = 3e-3;
constexpr double kLongStepSeconds = 2e-3;
/// Rows that make a step this much longer than it must be are cheap: it would pay its fixed costs again for them.
constexpr double kFairStretch = 1.5;
/// The narrowest chunk that is a wide step by itself.
constexpr int kNarrowestChunk = 64;
/// However tight the budget, prompts advance by so many rows.
constexpr int kLeastPromptRows = 16;
/// A backlog is long beside the step's other prompts if it has more than both of these.
constexpr int kShortBacklog = 128;
constexpr int kShortBacklogFactor = 4;

}  // namespace

void StepBudget::owe(int position) { load_ = owed_ = sizes_.cost.with(owed_, position, 1); }

int StepBudget::width() const {
  if (!busy_ || sizes_.busy_chunk_rows == 0) return sizes_.chunk_rows;
  // Many running sequences widen the step, or they would leave no rows for prompts.
  return std::min(sizes_.busy_chunk_rows + std::max(owed_.rows - kDraftingRows, 0), sizes_.chunk_rows);
}

double StepBudget::seconds_with(const StepLoad& load, const Backlog& backlog, int rows) const {
  return sizes_.cost.seconds(sizes_.cost.with(load, backlog.position, rows, backlog.scored ? rows : 0));
}

double StepBudget::limit_for(const Backlog& backlog) const {
  double limit = std::numeric_limits<double>::infinity();
  if (busy_ && sizes_.busy_chunk_rows == 0) {
    const double unavoidable = seconds_with(owed_, backlog, kNarrowestChunk);
    limit = sizes_.gap_seconds.value_or(std::max(kUsualGapSeconds, kFairStretch * unavoidable));
  }
  // The first token of a short turn would wait for all the rows of a long prompt in its step.
  if (has_whole_turn_ && backlog.rows > std::max(kShortBacklog, kShortBacklogFactor * (load_.rows - owed_.rows))) {
    limit = std::min(limit, kFairStretch * sizes_.cost.seconds(load_));
  }
  return limit;
}

int StepBudget::rows_for(const Backlog& backlog) const {
  int most = std::min(backlog.rows, sizes_.chunk_rows);
  if (backlog.scored) most = std::min(most, sizes_.scored_rows() - load_.scored_rows);
  if (most == 0) return 0;
  const double limit = limit_for(backlog);
  const auto fits = [&](int rows) { return seconds_with(load_, backlog, rows) <= limit; };
  if (fits(most)) return most;

  int enough = std::clamp(kLeastPromptRows - (load_.rows - owed_.rows), 0, most);
  for (int too_many = most; too_many - enough > 1;) {
    const int rows = (enough + too_many) / 2;
    (fits(rows) ? enough : too_many) = rows;
  }
  return enough;
}

void StepBudget::spend(int position, int rows, int scored_rows) {
  load_ = sizes_.cost.with(load_, position, rows, scored_rows);
}

bool StepBudget::is_long() const { return sizes_.cost.seconds(load_) >= kLongStepSeconds; }

}  // namespace everkernel::detail
