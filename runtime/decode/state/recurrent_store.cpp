#include "runtime/decode/state/recurrent_store.hpp"

#include <algorithm>

namespace everkernel::detail {
namespace {

/// Where a range starts, three ends of pages, the states before and after the last token, and one for each drafted one.
constexpr int kMostSnapshots = 1 + 3 + 2 + kMaxDraftTokens;
/// An answer keeps the ends of so many of its latest pages. With one, a rewind over the stop token could miss it.
constexpr int kAnswerSnapshots = 2;

}  // namespace

void RecurrentStore::reserve(Holdings& holdings, int /*length*/) const { holdings.snapshots.reserve(kMostSnapshots); }

int RecurrentStore::first_needed(int positions) const { return positions / page_tokens() - 1; }

int RecurrentStore::resumable(const Sequence& sequence, int positions) const {
  int held = 0;
  for (const Snapshot& snapshot : sequence.holdings.snapshots) {
    if (snapshot.positions <= positions) held = snapshot.positions;
  }
  for (int pages = positions / page_tokens(); pages * page_tokens() > held; --pages) {
    if (units().find(content_of(sequence, pages - 1)) != PagePool::kNone) return pages * page_tokens();
  }
  return held;
}

bool RecurrentStore::resume(Sequence& sequence, std::uint64_t step) {
  const int computed = sequence.holdings.computed;
  std::vector<Snapshot>& snapshots = sequence.holdings.snapshots;
  if (computed == 0 || (!snapshots.empty() && snapshots.back().positions == computed)) return true;
  const std::int32_t state = pool().find(content_of(sequence, first_needed(computed)));
  if (pool().completed_by(state) == step) return false;
  pool().hold(state);
  snapshots.push_back({computed, state, pool().completed_by(state)});
  slide(sequence.holdings, computed);
  return true;
}

void RecurrentStore::adopt(Sequence& /*sequence*/, int /*first*/) {}

bool RecurrentStore::is_worth_keeping(const Sequence& sequence, int positions) const {
  // The end of the turn, a wrong draft and a late Answer each go back to one of these.
  const int last = sequence.items.size() - 1;
  if (positions >= last) return true;
  // Other requests, and this one after a rewind, start from these.
  const auto page_start = [&](int position) { return position / page_tokens() * page_tokens(); };
  return positions == page_start(last) || positions == page_start(sequence.options.prompt_length - 1) ||
         positions == sequence.holdings.known_positions;
}

// A range has one snapshot at its end, which moves along as it grows, and stays behind only where it is worth keeping.
bool RecurrentStore::needs_state(const Sequence& sequence, std::uint64_t step) const {
  const std::vector<Snapshot>& snapshots = sequence.holdings.snapshots;
  return snapshots.empty() || snapshots.back().step != step || is_worth_keeping(sequence, snapshots.back().positions);
}

int RecurrentStore::reach(const Sequence& sequence, std::uint64_t step) const {
  const int computed = sequence.holdings.computed;
  if (needs_state(sequence, step) && units().free_pages() == 0) return computed;
  const int page_end = (computed / page_tokens() + 1) * page_tokens();
  return std::clamp(sequence.items.size() - 1, computed + 1, page_end);
}

void RecurrentStore::advance(Sequence& sequence, int end, StepPlan& plan) {
  std::vector<Snapshot>& snapshots = sequence.holdings.snapshots;
  if (needs_state(sequence, plan.step)) snapshots.push_back({end, pool().allocate(), plan.step});
  snapshots.back().positions = end;
}

void RecurrentStore::describe(Holdings& holdings, const RowRange& range, StepPlan& plan) const {
  plan.state_rows.resize(plan.state_rows.size() + range.rows, {.from = StateRow::kRowBefore});
  const std::span rows = std::span(plan.state_rows).last(range.rows);
  rows.front().from = StateRow::kNone;
  for (const Snapshot& snapshot : holdings.snapshots) {
    if (snapshot.positions == range.position) rows.front().from = snapshot.state;
    if (snapshot.positions > range.position) rows[snapshot.positions - range.position - 1].to = snapshot.state;
  }
}

void RecurrentStore::publish(const Sequence& sequence, int page, std::uint64_t step) {
  const std::vector<Snapshot>& snapshots = sequence.holdings.snapshots;
  const auto snapshot = std::ranges::find(snapshots, (page + 1) * page_tokens(), &Snapshot::positions);
  if (snapshot == snapshots.end()) return;
  pool().publish(snapshot->state, content_of(sequence, page), step);

  // Or a long answer would push all other snapshots out of the pool.
  const int older = page - kAnswerSnapshots;
  if ((older + 1) * page_tokens() <= sequence.options.prompt_length) return;
  if (const std::int32_t state = pool().find(content_of(sequence, older)); state != PagePool::kNone) {
    pool().hold(state);
    pool().withdraw(state);
    pool().release(state);
  }
}

void RecurrentStore::slide(Holdings& holdings, int position) {
  std::vector<Snapshot>& snapshots = holdings.snapshots;
  auto kept = snapshots.begin();
  for (; snapshots.end() - kept > 1 && (kept + 1)->positions <= position; ++kept) pool().release(kept->state);
  snapshots.erase(snapshots.begin(), kept);
}

void RecurrentStore::truncate(Holdings& holdings) {
  std::vector<Snapshot>& snapshots = holdings.snapshots;
  for (; !snapshots.empty() && snapshots.back().positions > holdings.computed; snapshots.pop_back()) {
    pool().release(snapshots.back().state);
  }
}

void RecurrentStore::retract(Holdings& holdings, int first, int count) {
  const auto is_void = [&](const Snapshot& each) { return each.positions > first && each.positions <= first + count; };
  for (const Snapshot& snapshot : holdings.snapshots) {
    if (is_void(snapshot)) pool().release(snapshot.state);
  }
  std::erase_if(holdings.snapshots, is_void);
  for (Snapshot& snapshot : holdings.snapshots) snapshot.positions -= snapshot.positions > first ? count : 0;
}

void RecurrentStore::share(const Holdings& copy) {
  for (const Snapshot& snapshot : copy.snapshots) pool().hold(snapshot.state);
}

}  // namespace everkernel::detail
