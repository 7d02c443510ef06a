#include "runtime/decode/draft_planner.hpp"

#include <algorithm>
#include <array>

#include "kernels/draft/cycle.hpp"

namespace everkernel::detail {
namespace {

constexpr std::array<std::int32_t, kMaxDrafterTokens> kUnknownDraft{-1, -1, -1, -1, -1, -1, -1};
static_assert(kMaxDrafterTokens + 1 == kMatchedRows);

std::span<const std::int32_t> host_draft(Sequence& sequence) {
  return sequence.verifier.draft(sequence.items.ids(), sequence.options.speculate);
}

/// Whether its next token is still on the device, and a draft of the host's would begin after that.
bool host_draft_waits(Sequence& sequence) {
  return sequence.verifier.queued_tokens() > 0 && !host_draft(sequence).empty();
}

bool only_decodes(const Line& running) {
  int count = 0;
  return std::ranges::all_of(running, [&](const auto& each) {
    const Sequence& sequence = *each.second;
    return !sequence.needs_rows() || (sequence.rows_after(sequence.holdings.computed) == 1 && ++count <= kMatchedRows);
  });
}

/// Lets the drafter compute what it has missed before `position`, and returns whether that is all of it.
bool catch_up(StepPlan& plan, Sequence& sequence, int position, int most_rows) {
  int& computed = sequence.holdings.drafter_computed;
  if (computed < position && plan.catch_up.rows == 0) {
    plan.catch_up = {&sequence, computed, std::min(position - computed, most_rows)};
    computed += plan.catch_up.rows;
  }
  return computed >= position;
}

}  // namespace

DraftPlanner::DraftPlanner(const Sizes& sizes) : sizes_(sizes), policy_(sizes) { wishes_.reserve(kMatchedRows); }

// All sequences wait together, or one would have only every other step.
bool DraftPlanner::prepare(const Line& running, bool admits) {
  is_matched_ = sizes_.drafter && !admits && only_decodes(running);
  const bool has_drafter_tokens = is_matched_ && share_rows(running);
  const bool takes_drafts = sizes_.drafter ? is_matched_ : running.size() < kDraftingRows;
  return std::ranges::all_of(running, [&](const auto& each) {
    Sequence& sequence = *each.second;
    if (takes_drafts && host_draft_waits(sequence)) return false;
    const bool is_chained = sequence.verifier.queued_drafts() > 0 ||
                            (is_matched_ && sequence.verifier.queued_tokens() > 0 && sequence.draft_rows > 0);
    return !is_chained || may_chain(sequence, has_drafter_tokens);
  });
}

// The host's drafts come first. Returns whether the drafter has any to make.
bool DraftPlanner::share_rows(const Line& running) {
  const auto takes_part = [](const auto& each) { return each.second->needs_rows(); };
  int spare = kMatchedRows - static_cast<int>(std::ranges::count_if(running, takes_part));
  wishes_.clear();
  for (const auto& [order, sequence] : running) {
    sequence->draft_rows = 0;
    if (!sequence->needs_rows()) continue;
    const auto own = static_cast<int>(host_draft(*sequence).size());
    const int room = sequence->options.length_limit - 1 - sequence->planned_length();
    sequence->draft_rows = std::min(own, spare);
    spare -= sequence->draft_rows;
    wishes_.push_back(
        {&sequence->acceptance, sequence->holdings.computed, 1 + sequence->draft_rows, own > 0 ? 0 : room});
  }
  policy_.choose(wishes_, spare);
  auto wish = wishes_.begin();
  for (const auto& [order, sequence] : running) sequence->draft_rows += sequence->needs_rows() ? (wish++)->tokens : 0;
  return std::ranges::any_of(wishes_, [](const DraftWish& each) { return each.tokens > 0; });
}

// The device can tell the right drafts only of a step that samples all its rows. A step without drafts is quicker
// alone.
bool DraftPlanner::may_chain(const Sequence& sequence, bool drafts) const {
  const CheckedOptions& options = sequence.options;
  const bool samples_all = options.lock_step == LockStep::off && !options.sampling.use_counts;
  const bool verifies = sequence.verifier.queued_drafts() > 0;
  const bool fits = sequence.holdings.computed + 1 + sequence.draft_rows < options.length_limit;
  return is_matched_ && drafts && samples_all && (!verifies || (sequence.verifier.is_drafters() && fits));
}

std::span<const std::int32_t> DraftPlanner::draft_for(StepPlan& plan, Sequence& sequence, const RowRange& range) const {
  if (!sizes_.drafter) return range.follows < 0 ? host_draft(sequence) : std::span<const std::int32_t>();
  if (!is_matched_ || sequence.draft_rows == 0) return {};
  if (const std::span own = host_draft(sequence); !own.empty()) return own.first(sequence.draft_rows);
  if (sizes_.drafter->may_lag && !catch_up(plan, sequence, range.position, sizes_.catch_up_rows())) return {};
  return std::span(kUnknownDraft).first(sequence.draft_rows);
}

void DraftPlanner::note_range(const StepPlan& plan, Sequence& sequence, const RowRange& range) const {
  int& computed = sequence.holdings.drafter_computed;
  if (plan.drafter_follows && computed >= range.position) computed = range.position + range.rows;
  // It stays stale while the drafter catches up.
  if (range.logit_rows > 0) sequence.acceptance.count_step(range.drafter_tokens > 0);
}

}  // namespace everkernel::detail
