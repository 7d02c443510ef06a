// Which tokens are drawn, and how often.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/sampling/math.hpp"
#include "tests/kernels/sampling/problem.hpp"

namespace everkernel::test {
namespace {

using ::testing::ElementsAreArray;

EVERKERNEL_SUITE(SamplingDraw);

std::vector<std::int32_t> drawn_tokens(const std::vector<int>& tally) {
  std::vector<std::int32_t> tokens;
  for (std::size_t token = 0; token < tally.size(); ++token) {
    if (tally[token] > 0) tokens.push_back(static_cast<std::int32_t>(token));
  }
  return tokens;
}

/// The ids from the most probable down, and each id's probability, by the textbook: sort, then cut three times.
struct Expected {
  std::vector<std::int32_t> order;
  std::size_t kept;
  std::vector<double> probabilities;

  Expected(const std::vector<float>& logits, const SamplingParameters& p)
      : order(logits.size()), kept(logits.size()), probabilities(logits.size()) {
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, [&](int a, int b) { return logits[a] > logits[b]; });
    std::vector<double> weights;
    weights.reserve(order.size());
    for (const int token : order)
      weights.push_back(std::exp((double{logits[token]} - logits[order[0]]) / p.temperature));
    const auto total = [&] { return std::accumulate(weights.data(), weights.data() + kept, 0.0); };

    while (p.top_k > 0 && weights[kept - 1] < weights[p.top_k - 1]) --kept;
    const double limit = p.top_p * total();
    for (double above = total() - weights[kept - 1]; p.top_p < 1 && kept > 1 && above >= limit;) {
      above -= weights[--kept - 1];
    }
    while (weights[kept - 1] < p.min_p) --kept;
    const double sum = total();
    for (std::size_t rank = 0; rank < kept; ++rank) probabilities[order[rank]] = weights[rank] / sum;
  }
};

TEST_P(SamplingDraw, GreedyTakesTheLowestIdOfTheBest) {
  Sampler sampler(make_runtime());
  for (const int vocabulary : {1, 2, 33, 257, 32769, 151936}) {
    for (const int first : {0, vocabulary / 3, vocabulary - 1}) {
      std::vector<float> logits = random_logits(vocabulary, 1, first);
      for (int token = first; token < vocabulary; token += 1 + token / 7) logits[token] = 9;
      EXPECT_EQ(sampler.run({logits, {{.parameters = {.temperature = 0}}}})[0].token, first) << vocabulary;
    }
  }
  EXPECT_EQ(sampler.run({{-1, -0.0F, 0.0F}, {{.parameters = {.temperature = 0}}}})[0].token, 1);
  EXPECT_TRUE(sampler.scratch_is_zero());
}

TEST_P(SamplingDraw, EdgeCasesKeepTheRightTokens) {
  struct Case {
    const char* name;
    std::vector<float> logits;
    SamplingParameters parameters;
    std::vector<std::int32_t> kept;
  };
  const std::vector<float> ten_equal(10, 2.5F);
  const std::vector<float> halving{std::log(8.0F), std::log(4.0F), std::log(2.0F), 0};
  const std::vector<Case> cases{
      {"top-k keeps ties", {1, 0, 1, 2, 1}, {.top_k = 2}, {0, 2, 3, 4}},
      {"top-k beyond the vocabulary", {1, 0, 1}, {.top_k = 1 << 30}, {0, 1, 2}},
      {"top-k beyond the finite logits", {1, -kInfinity, 0, -kInfinity}, {.top_k = 3}, {0, 2}},
      {"top-p splits ties by id", ten_equal, {.top_p = 0.5F}, {0, 1, 2, 3, 4}},
      {"top-p on a decimal border", ten_equal, {.top_p = 0.8F}, {0, 1, 2, 3, 4, 5, 6, 7}},
      {"top-p 0", {0, 1, 1}, {.top_p = 0}, {1}},
      {"tiny top-p", {0, 1, 1}, {.top_p = 1e-30F}, {1}},
      {"top-p follows top-k", halving, {.top_k = 2, .top_p = 0.6F}, {0}},
      {"top-p follows temperature", halving, {.temperature = 0.5F, .top_p = 0.9F}, {0, 1}},
      {"min-p follows top-p", halving, {.top_p = 0.6F, .min_p = 0.4F}, {0, 1}},
      {"min-p 1", {3, 2.999F, 3}, {.min_p = 1}, {0, 2}},
      {"tiny temperature", {3, 2.999F, 3}, {.temperature = 1e-44F}, {0, 2}},
      {"huge temperature", {-1e6F, -kInfinity, 1e6F}, {.temperature = 3e38F}, {0, 2}},
      {"huge logits", {3e38F, -3e38F, 3e38F}, {.top_p = 0.99F}, {0, 2}},
  };
  Sampler sampler(make_runtime());
  for (const auto& [name, logits, parameters, kept] : cases) {
    EXPECT_THAT(drawn_tokens(sampler.tally({logits, {{.parameters = parameters}}}, 128)), ElementsAreArray(kept))
        << name;
  }
}

TEST_P(SamplingDraw, BordersAreExactInALargeVocabulary) {
  const std::vector<float> smooth = random_logits(20011, 0.5F, 1);
  std::vector<float> tied = smooth;
  for (float& logit : tied) logit = std::round(logit * 2) / 2;
  // All the likely tokens then fall to a few threads, and overflow the shortlist.
  std::vector<float> clustered = smooth;
  for (std::size_t token = 0; token < clustered.size(); ++token) clustered[token] += token % 1024 < 24 ? 3 : 0;

  Sampler sampler(make_runtime());
  for (const std::vector<float>& logits : {smooth, tied, clustered}) {
    for (const SamplingParameters& parameters : std::vector<SamplingParameters>{{.top_k = 50},
                                                                                {.top_k = 200, .top_p = 0.9F},
                                                                                {.top_k = 5000},
                                                                                {.top_k = 5000, .top_p = 0.7F},
                                                                                {.top_p = 0.6F},
                                                                                {.min_p = 0.1F}}) {
      SCOPED_TRACE(::testing::Message() << "top-k " << parameters.top_k << ", top-p " << parameters.top_p);
      const Expected expected(logits, parameters);
      const SamplingProblem problem{logits, {{.parameters = parameters}}};
      EXPECT_EQ(sampler.can_draw(problem, expected.order[expected.kept - 1]), true);
      EXPECT_EQ(sampler.can_draw(problem, expected.order.at(expected.kept)), false);
    }
  }
  EXPECT_TRUE(sampler.scratch_is_zero());
}

TEST_P(SamplingDraw, PassesAChiSquareTest) {
  constexpr int kDraws = 8192;
  const std::vector<float> logits = random_logits(300, 0.7F, 2);
  Sampler sampler(make_runtime());
  for (const SamplingParameters& parameters :
       std::vector<SamplingParameters>{{.temperature = 1.5F},
                                       {.temperature = 0.6F, .top_k = 40, .top_p = 0.9F},
                                       {.top_p = 0.5F},
                                       {.min_p = 0.2F}}) {
    const Expected expected(logits, parameters);
    const std::vector<int> tally = sampler.tally({logits, {{.parameters = parameters, .seed = 3}}}, kDraws);
    double chi_square = 0;
    for (std::size_t token = 0; token < logits.size(); ++token) {
      const double mean = expected.probabilities[token] * kDraws;
      if (mean > 0 || tally[token] > 0) chi_square += std::pow(tally[token] - mean, 2) / mean;
    }
    // The cube root is close to normal (Wilson and Hilferty). Too good a fit would be as suspect as too bad a one.
    const auto freedom = static_cast<double>(expected.kept - 1);
    const double deviations = (std::cbrt(chi_square / freedom) - 1 + 2 / (9 * freedom)) / std::sqrt(2 / (9 * freedom));
    EXPECT_LT(std::abs(deviations), 3.3) << chi_square << " for " << freedom << " degrees of freedom";
  }
}

TEST(SamplingMath, LogarithmAndExponentialAreAccurate) {
  using namespace detail::sampling;  // NOLINT(google-build-using-namespace)
  for (int step = 0; step < 126000; ++step) {
    const float power = static_cast<float>(step) * -0.001F;
    ASSERT_NEAR(exp2_of(power, 38) / std::exp2(power + 38.0), 1, 2e-7) << power;
    const float value = std::exp2(power + 20);
    ASSERT_NEAR(log2_of(split(value)), std::log2(double{value}), 4e-7 * std::abs(std::log2(value))) << value;
  }
}

TEST(SamplingMath, NeighbouringSeedsPositionsAndTokensAreUncorrelated) {
  using detail::sampling::Noise;
  constexpr int kSamples = 40000;
  const auto centred = [](float noise) { return std::exp2(-std::exp2(-noise)) - 0.5; };
  std::array<double, 4> sums{};
  for (int i = 0; i < kSamples; ++i) {
    const int seed = i % 200;
    const int position = i / 200;
    const double here = centred(Noise(seed, position)(5));
    sums[0] += here * centred(Noise(seed + 1, position)(5));
    sums[1] += here * centred(Noise(seed, position + 1)(5));
    sums[2] += here * centred(Noise(seed, position)(6));
    sums[3] += here * centred(Noise(seed + 1, position - 1)(5));
  }
  for (const double sum : sums) EXPECT_LT(std::abs(sum * 12 / std::sqrt(kSamples)), 3.5);
}

}  // namespace
}  // namespace everkernel::test
