// How many tokens a drafter is asked for, with the costs that are estimated for an H100.
#include "runtime/decode/draft_policy.hpp"

#include <gmock/gmock.h>

#include <vector>

#include "tests/runtime/decode/fake_device.hpp"

namespace everkernel::test {
namespace {

using detail::Acceptance;
using ::testing::ElementsAre;

detail::Sizes drafting_sizes(const char* target, const char* drafter) {
  return {.cost = cost_on_h100(target),
          .drafter = detail::DrafterSizes{.tokens = 7, .may_lag = true, .cost = cost_on_h100(drafter)}};
}

std::vector<int> draft_lengths(const detail::Sizes& sizes, const std::vector<Acceptance>& requests) {
  std::vector<detail::DraftWish> wishes;
  wishes.reserve(requests.size());
  for (const Acceptance& each : requests) wishes.push_back({&each, 100, 1, 100});
  detail::DraftPolicy(sizes).choose(wishes, 8 - static_cast<int>(wishes.size()));
  std::vector<int> lengths;
  lengths.reserve(wishes.size());
  for (const detail::DraftWish& wish : wishes) lengths.push_back(wish.tokens);
  return lengths;
}

Acceptance accepting(double share) { return {.right = 20 * share, .tried = 20}; }

TEST(DraftPolicy, DraftsLongerTheMoreIsAcceptedAndNotAtAllWhereItCannotPay) {
  const detail::Sizes sizes = drafting_sizes("qwen3-8b", "qwen2.5-0.5b");
  EXPECT_THAT(draft_lengths(sizes, {accepting(0.2)}), ElementsAre(0));
  EXPECT_THAT(draft_lengths(sizes, {accepting(0.7)}),
              ElementsAre(::testing::AllOf(::testing::Gt(1), ::testing::Lt(6))));
  EXPECT_THAT(draft_lengths(sizes, {accepting(0.97)}), ElementsAre(7));
  EXPECT_THAT(draft_lengths(sizes, {accepting(0.01), accepting(0.97)}), ElementsAre(0, 6));
  // Each further row reads more experts, and an equally large drafter saves nothing.
  EXPECT_THAT(draft_lengths(drafting_sizes("qwen3-30b-a3b", "qwen2.5-0.5b"), {accepting(0.7)}), ElementsAre(0));
  EXPECT_THAT(draft_lengths(drafting_sizes("qwen3-8b", "qwen3-8b"), {accepting(1)}), ElementsAre(0));
}

TEST(DraftPolicy, AFixedLengthIsSharedOutWhateverItCosts) {
  detail::Sizes sizes = drafting_sizes("qwen3-8b", "qwen3-8b");
  sizes.drafter->is_fixed = true;
  sizes.drafter->tokens = 4;
  EXPECT_THAT(draft_lengths(sizes, {accepting(0)}), ElementsAre(4));
  EXPECT_THAT(draft_lengths(sizes, {accepting(0), accepting(1), accepting(1)}), ElementsAre(2, 2, 1));
}

TEST(DraftPolicy, AWrongDrafterIsTriedEverLessOftenAndComesBackWhenItIsRight) {
  const detail::Sizes sizes = drafting_sizes("qwen3-8b", "qwen2.5-0.5b");
  detail::DraftPolicy policy(sizes);
  Acceptance acceptance = policy.expected();
  const auto steps_with_drafts = [&](int steps, bool is_right) {
    int count = 0;
    for (; steps > 0; --steps) {
      const int tokens = draft_lengths(sizes, {acceptance}).front();
      acceptance.count_step(tokens > 0);
      for (int i = 0; i < (is_right ? tokens : std::min(tokens, 1)); ++i) policy.record(acceptance, is_right);
      count += tokens > 0 ? 1 : 0;
    }
    return count;
  };
  EXPECT_LE(steps_with_drafts(128, false), 6);
  EXPECT_LE(steps_with_drafts(1024, false), 9);
  EXPECT_THAT(draft_lengths(sizes, {policy.expected()}), ElementsAre(0));
  const Acceptance first_turn = acceptance;
  acceptance = policy.expected();
  EXPECT_LE(steps_with_drafts(128, false), 2);
  acceptance = first_turn;
  steps_with_drafts(200, true);
  EXPECT_EQ(steps_with_drafts(50, true), 50);
}

}  // namespace
}  // namespace everkernel::test
