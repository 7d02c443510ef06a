#include "runtime/decode/draft_policy.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>

#include "kernels/draft/cycle.hpp"

namespace everkernel::detail {
namespace {

/// What is left of the earlier tokens' weight after each new one.
constexpr double kAcceptanceMemory = 0.95;
constexpr int kLongestDraftPause = 128;
/// A draft is tried again only if it would pay at this acceptance.
constexpr double kHopedAcceptance = 0.9;
/// Several rows that keep the bits of one are taken to be so much slower than StepCost says. It is not fitted.
constexpr double kMatchingSlowdown = 1.2;

}  // namespace

void Acceptance::add(bool is_right) {
  right = kAcceptanceMemory * right + (is_right ? 1 : 0);
  tried = kAcceptanceMemory * tried + 1;
  if (is_right) pause = kShortestPause;
}

void Acceptance::count_step(bool has_drafts) {
  if (has_drafts && is_stale()) {
    right /= 2;
    tried /= 2;
    pause = std::min(2 * pause, kLongestDraftPause);
  }
  idle_steps = has_drafts ? 0 : std::min(idle_steps + 1, kLongestDraftPause);
}

Acceptance DraftPolicy::expected() const {
  Acceptance acceptance;
  acceptance.right = overall_.share() * acceptance.tried;
  // A drafter that has long been wrong is not tried afresh in each turn.
  const double pause = std::min<double>(acceptance.tried / overall_.share(), kLongestDraftPause);
  acceptance.pause = std::max(acceptance.pause, static_cast<int>(pause));
  return acceptance;
}

void DraftPolicy::record(Acceptance& acceptance, bool is_right) {
  acceptance.add(is_right);
  overall_.add(is_right);
}

// The chance that one more token counts. A fixed length is shared out evenly instead.
double DraftPolicy::gain_of_next(const DraftWish& wish) const {
  if (wish.tokens >= std::min(wish.most, sizes_.drafter->tokens)) return -1;
  if (sizes_.drafter->is_fixed) return 1.0 / (wish.tokens + 1);
  if (wish.acceptance->is_stale() && wish.tokens == 0) return kHopedAcceptance;
  return std::pow(wish.acceptance->share(), wish.tokens + 1);
}

double DraftPolicy::seconds(std::span<const DraftWish> wishes) const {
  const DrafterSizes& drafter = *sizes_.drafter;
  StepLoad step;
  StepLoad pass;
  int longest = 0;
  for (const DraftWish& wish : wishes) {
    // Each matched row reads the context, and stores a state, for itself.
    for (int row = 0; row < wish.rows + wish.tokens; ++row) step = sizes_.cost.with(step, wish.position + row, 1);
    if (wish.tokens > 0) pass = drafter.cost.with(pass, wish.position, drafter.in_one_pass ? wish.tokens + 1 : 1);
    longest = std::max(longest, wish.tokens);
  }
  // One that may lag follows only the steps that it has drafted for.
  const int passes = longest == 0 ? 0 : (drafter.in_one_pass ? 1 : longest) + (drafter.may_lag ? 1 : 0);
  return sizes_.cost.seconds(step) * (step.rows > 1 ? kMatchingSlowdown : 1) + passes * drafter.cost.seconds(pass);
}

// The first row may cost more than it gains and the later ones not, so all are given out before the best point is kept.
void DraftPolicy::choose(std::span<DraftWish> wishes, int spare) const {
  if (wishes.empty()) return;
  std::array<DraftWish*, kMatchedRows> given{};
  auto tokens = static_cast<double>(wishes.size());
  double best_rate = tokens / seconds(wishes);
  int count = 0;
  int best_count = 0;
  while (count < spare) {
    DraftWish& next = *std::ranges::max_element(wishes, {}, [&](const DraftWish& wish) { return gain_of_next(wish); });
    const double gain = gain_of_next(next);
    if (gain < 0) break;
    tokens += gain;
    ++next.tokens;
    given.at(count++) = &next;
    if (const double rate = tokens / seconds(wishes); sizes_.drafter->is_fixed || rate > best_rate) {
      best_rate = rate;
      best_count = count;
    }
  }
  while (count > best_count) --given.at(--count)->tokens;
}

}  // namespace everkernel::detail
