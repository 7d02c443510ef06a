// What a row can ask for besides a draw, and how it fails.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/kernels/sampling/problem.hpp"

namespace everkernel::test {
namespace {

using ::testing::ElementsAre;

EVERKERNEL_SUITE(SamplingRows);

constexpr SamplingParameters kGreedy{.temperature = 0};

std::vector<std::int32_t> tokens_of(const std::vector<SamplingResult>& results) {
  std::vector<std::int32_t> tokens(results.size());
  std::ranges::transform(results, tokens.begin(), &SamplingResult::token);
  return tokens;
}

TEST_P(SamplingRows, BiasAndMaskComeFromTheRowsSlotIfItUsesThem) {
  constexpr int kVocabulary = 40;
  SamplingProblem problem{.requests = {{.parameters = kGreedy, .slot = 1},
                                       {.parameters = kGreedy, .slot = 0, .use_bias = true},
                                       {.parameters = kGreedy, .slot = 1, .use_bias = true},
                                       {.parameters = kGreedy, .slot = 0, .use_mask = true},
                                       {.parameters = kGreedy, .slot = 1, .use_bias = true, .use_mask = true}},
                          .bias = std::vector<float>(2 * kVocabulary),
                          .masks = {1U << 31, 1U << 2 | 1U << 20, 1U << 7, 0}};
  for (int i = 0; i < 5 * kVocabulary; ++i) problem.logits.push_back(static_cast<float>(i % kVocabulary));
  problem.bias[39] = -kInfinity;
  problem.bias[kVocabulary + 3] = 100;
  EXPECT_THAT(tokens_of(Sampler(make_runtime()).run(problem)), ElementsAre(39, 38, 3, 34, 7));
}

TEST_P(SamplingRows, OnlyTheRepetitionPenaltyCoversThePrompt) {
  Sampler sampler(make_runtime());
  const auto choice = [&](std::vector<float> logits, std::uint32_t count, SamplingParameters parameters) {
    parameters.temperature = 0;
    return sampler.run({std::move(logits), {{.parameters = parameters, .use_counts = true}}, {count, 0}})[0].token;
  };
  EXPECT_EQ(choice({4, 2.1F}, kInPrompt, {.repetition_penalty = 2}), 1);
  EXPECT_EQ(choice({4, 1.9F}, kInPrompt + 5, {.repetition_penalty = 2}), 0);
  EXPECT_EQ(choice({-1, -1.9F}, 1, {.repetition_penalty = 2}), 1);
  EXPECT_EQ(choice({4, 3}, kInPrompt, {.presence_penalty = 2, .frequency_penalty = 2}), 0);
  EXPECT_EQ(choice({4, 3}, 1, {.presence_penalty = 1.1F}), 1);
  EXPECT_EQ(choice({4, 3}, 9, {.presence_penalty = 0.9F}), 0);
  EXPECT_EQ(choice({4, 3}, kInPrompt + 2, {.frequency_penalty = 0.4F}), 0);
  EXPECT_EQ(choice({4, 3}, 3, {.frequency_penalty = 0.4F}), 1);
}

TEST_P(SamplingRows, ChosenAndForcedTokensAreCounted) {
  SamplingProblem problem{{0, 1, 0, 0, 1, 0, 0, 1, 0, 0, 1, 0},
                          {{.parameters = kGreedy, .slot = 1, .use_counts = true},
                           {.forced_token = 2, .slot = 0, .use_counts = true},
                           {.parameters = kGreedy, .slot = 2},
                           {.slot = 2, .use_counts = true, .skip = true}},
                          {0, 0, 4, 0, kInPrompt, 0, 0, 0, 0}};
  constexpr int kUnwritten = -7;
  EXPECT_THAT(tokens_of(Sampler(make_runtime()).run(problem)), ElementsAre(1, 2, 1, kUnwritten));
  EXPECT_THAT(problem.counts, ElementsAre(0, 0, 5, 0, kInPrompt + 1, 0, 0, 0, 0));
}

TEST_P(SamplingRows, LogProbabilitiesAreThoseOfTheLogitsAsGiven) {
  constexpr int kVocabulary = 50257;
  std::vector<float> rounded = random_logits(kVocabulary, 1, 2);
  for (float& logit : rounded) logit = std::round(logit);
  std::vector<float> two_finite(kVocabulary, -kInfinity);
  two_finite[7] = two_finite[40000] = -300;

  Sampler sampler(make_runtime());
  for (const auto& logits : {random_logits(kVocabulary, 4, 1), rounded, std::vector(kVocabulary, 9.0F), two_finite}) {
    std::vector<int> order(kVocabulary);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, [&](int a, int b) { return logits[a] > logits[b]; });
    double total = 0;
    for (const double logit : logits) total += std::exp(logit);
    const auto exact = [&](int token) { return logits.at(token) - std::log(total); };

    for (const SamplingRow& request :
         {SamplingRow{.parameters = {.temperature = 3, .top_k = 9}, .top_count = kMaxTopTokens, .use_bias = true},
          SamplingRow{.forced_token = 7, .log_probability = true}}) {
      const SamplingResult result = sampler.run({logits, {request}, {}, random_logits(kVocabulary, 1, 3)})[0];
      EXPECT_NEAR(result.log_probability, exact(result.token), 1e-5);
      ASSERT_EQ(result.top_count, std::min(request.top_count, logits == two_finite ? 2 : kVocabulary));
      for (int rank = 0; rank < result.top_count; ++rank) {
        EXPECT_EQ(result.top[rank].token, order[rank]);
        EXPECT_NEAR(result.top[rank].log_probability, exact(order[rank]), 1e-5);
      }
    }
  }
}

TEST_P(SamplingRows, AFailingRowLeavesItsNeighboursAndItsCountsAlone) {
  constexpr int kVocabulary = 3000;
  Sampler sampler(make_runtime());
  for (const SamplingRow& request : {SamplingRow{.parameters = kGreedy}, SamplingRow{.parameters = {.top_p = 0.9F}},
                                     SamplingRow{.parameters = {.top_k = 5}, .top_count = 3}}) {
    SamplingProblem healthy{random_logits(3 * kVocabulary, 1, 4), std::vector(3, request), std::vector(kVocabulary, 0U),
                            std::vector(kVocabulary, 0.0F), std::vector(mask_words(kVocabulary), ~1U)};
    healthy.requests[1].use_counts = healthy.requests[1].use_bias = healthy.requests[1].use_mask = true;
    const std::vector<SamplingResult> expected = sampler.run(SamplingProblem(healthy));

    const auto expect_error = [&](SamplingError error, void (*damage)(SamplingProblem&)) {
      SamplingProblem problem = healthy;
      damage(problem);
      EXPECT_THAT(sampler.run(problem),
                  ElementsAre(expected[0], SamplingResult{.token = -1, .error = error}, expected[2]));
      EXPECT_EQ(problem.counts, healthy.counts);
    };
    using enum SamplingError;
    expect_error(not_finite, [](auto& p) { p.logits[2 * kVocabulary - 1] = kNan; });
    expect_error(not_finite, [](auto& p) { p.logits[kVocabulary + 1234] = kInfinity; });
    expect_error(not_finite, [](auto& p) { p.logits[kVocabulary] = -kNan; });  // Masked.
    expect_error(not_finite, [](auto& p) { p.bias[17] = kNan; });
    expect_error(nothing_allowed, [](auto& p) { std::ranges::fill(p.masks, 0); });
    expect_error(nothing_allowed, [](auto& p) { std::fill_n(&p.logits[kVocabulary], kVocabulary, -kInfinity); });
    expect_error(bad_row, [](auto& p) { p.requests[1].parameters.temperature = kNan; });
    expect_error(bad_row, [](auto& p) { p.requests[1].forced_token = kVocabulary; });
    expect_error(bad_row, [](auto& p) { p.requests[1].top_count = kMaxTopTokens + 1; });
    expect_error(bad_row, [](auto& p) { p.requests[1].slot = 1; });
    expect_error(bad_row, [](auto& p) { p.requests[1].slot = -1; });
    expect_error(bad_row, [](auto& p) { p.masks.clear(); });
  }
  EXPECT_TRUE(sampler.scratch_is_zero());
}

}  // namespace
}  // namespace everkernel::test
