#include "runtime/decode/overtaking.hpp"

#include <algorithm>

namespace everkernel::detail {
namespace {

/// Of the running sequences that meet a condition, and of the first in line if it does.
template <class Condition>
Sequence* oldest_that(const Line& running, const Line& arrivals, Condition holds) {
  Sequence* found = nullptr;
  const auto consider = [&](Sequence& each) {
    if (each.needs_rows() && holds(each) && (found == nullptr || each.rank < found->rank)) found = &each;
  };
  for (const auto& [order, sequence] : running) consider(*sequence);
  if (!arrivals.empty()) consider(*arrivals.begin()->second);
  return found;
}

}  // namespace

Sequence* find_overdue(const Line& running, const Line& arrivals) {
  return oldest_that(running, arrivals, [](const Sequence& each) { return each.overtaken_steps == kPatience; });
}

// One prompt of a higher priority counts once, however many steps it takes: only new turns can starve anyone.
void count_overtaking(const StepPlan& plan, const Line& running, const Line& arrivals) {
  Sequence* behind = oldest_that(running, arrivals, [&](const Sequence& each) {
    return each.planned_step != plan.step || each.holdings.computed < each.items.size();
  });
  if (behind == nullptr) return;
  bool was_overtaken = false;
  for (const RowRange& range : plan.ranges) {
    const Sequence& other = *range.sequence;
    const bool has_input = range.rows > std::max(range.logit_rows, 1);
    if (other.rank <= behind->rank || !(range.new_slot || (has_input && other.priority <= behind->priority))) continue;
    was_overtaken = true;
    behind->overtaken_by = std::max(behind->overtaken_by, other.priority);
  }
  if (was_overtaken) behind->overtaken_steps = std::min(behind->overtaken_steps + 1, kPatience);
}

}  // namespace everkernel::detail
