// The router's choices and gates, against a reference in double precision.
#include <everkernel/experts.hpp>

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>
#include <random>
#include <set>
#include <vector>

#include "tests/support/executors.hpp"
#include "tests/support/numeric.hpp"

namespace everkernel::test {
namespace {

using ::testing::ElementsAre;

EVERKERNEL_SUITE(Route);

class RouteTrial {
 public:
  RouteTrial(const Runtime& runtime, const Values& logits, int experts, int choices)
      : runtime_(runtime),
        rows_(static_cast<int>(logits.size()) / experts),
        logits_(runtime, logits),
        gates_(runtime, rows_ * choices),
        groups_(runtime, rows_ * grouping_row_bytes(choices) / sizeof(float)),
        chosen_(runtime_.upload(std::vector<std::int32_t>(rows_ * choices, -7))) {
    routing = {.grouping = {rows_, choices, experts, groups_.bytes()},
               .logits = logits_.floats(),
               .chosen = chosen_,
               .gates = gates_.floats()};
  }

  /// Returns the choices.
  std::vector<std::int32_t> run() {
    Graph graph;
    graph.add(route(routing));
    runtime_.submit(runtime_.compile(graph)).wait();
    groups_.read();
    return runtime_.download(chosen_);
  }

  Values gates() { return gates_.read(); }

  Routing routing;

 private:
  Runtime runtime_;
  int rows_;
  Guarded logits_, gates_, groups_;
  Buffer<std::int32_t> chosen_;
};

Values reference_scores(RouterScore kind, Values scores) {
  for (double& score : scores) score = std::exp(score);
  const double sum = std::accumulate(scores.begin(), scores.end(), 0.0);
  for (double& score : scores) score /= kind == RouterScore::softmax ? sum : 1 + score;
  return scores;
}

void expect_reference_routing(const Runtime& runtime, int rows, int experts, int choices, const Router& router,
                              bool has_vectors) {
  SCOPED_TRACE(::testing::PrintToString(std::vector{rows, experts, choices}));
  std::mt19937 engine(rows + experts);
  const Values logits = random_values(engine, rows * experts, 4);
  const Values bias = random_values(engine, experts, has_vectors ? 0.2 : 0);
  const Values scales = has_vectors ? random_values(engine, experts, 2) : Values(experts, 1);
  const Guarded bias_buffer(runtime, bias), scales_buffer(runtime, scales);
  RouteTrial trial(runtime, logits, experts, choices);
  trial.routing.router = router;
  if (has_vectors) {
    trial.routing.selection_bias = bias_buffer.floats();
    trial.routing.expert_scales = scales_buffer.floats();
  }

  std::vector<std::int32_t> chosen;
  std::vector<Expected> gates;
  for (auto row = logits.begin(); row != logits.end(); row += experts) {
    const Values scores = reference_scores(router.score, {row, row + experts});
    std::vector<int> best(experts);
    std::iota(best.begin(), best.end(), 0);
    std::ranges::sort(best, std::greater(), [&](int expert) { return scores[expert] + bias[expert]; });
    best.resize(choices);
    double sum = router.epsilon;
    for (const int expert : best) sum += scores[expert];
    for (const int expert : best) {
      const double gate = scores[expert] / (router.normalizes ? sum : 1) * router.scale * scales[expert];
      chosen.push_back(expert);
      gates.push_back({gate, 4e-6 * std::abs(gate)});
    }
  }
  EXPECT_EQ(trial.run(), chosen);
  EXPECT_TRUE(matches(trial.gates(), gates));
}

TEST_P(Route, AgreesWithTheReference) {
  const Runtime runtime = make_runtime();
  const Router sigmoid{.score = RouterScore::sigmoid, .epsilon = 0.25F, .scale = 2.5F};
  for (const int rows : {1, 8, 9, 70}) {
    expect_reference_routing(runtime, rows, 128, 8, {}, false);
    expect_reference_routing(runtime, rows, 5, 5, {.normalizes = false}, true);
    expect_reference_routing(runtime, rows, 101, 3, sigmoid, true);
  }
  expect_reference_routing(runtime, 8, kMostExperts, kMostChoices, {.normalizes = false}, false);
}

TEST_P(Route, TakesTheFirstOfEqualLogitsAndTellsTheLastBitApart) {
  Values logits(3 * 100, -1);
  logits[99] = logits[35] = logits[67] = logits[4] = 2;
  // Their sigmoids are all 1.
  logits[100 + 3] = logits[100 + 9] = 30;
  logits[100 + 70] = std::nextafter(30.0F, 31.0F);
  logits[200 + 8] = -0.0;
  logits[200 + 9] = 0.0;
  RouteTrial trial(make_runtime(), logits, 100, 3);
  trial.routing.router.score = RouterScore::sigmoid;
  EXPECT_THAT(trial.run(), ElementsAre(4, 35, 67, 70, 3, 9, 8, 9, 0));
}

TEST_P(Route, ChoosesRealExpertsEvenForLogitsThatAreNotFinite) {
  constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  RouteTrial trial(make_runtime(), {kNan, -kNan, kNan, -kInfinity, -kInfinity, -kInfinity}, 3, 3);
  const std::vector<std::int32_t> chosen = trial.run();
  EXPECT_THAT(std::set(chosen.begin(), chosen.begin() + 3), ElementsAre(0, 1, 2));
  EXPECT_THAT(std::set(chosen.begin() + 3, chosen.end()), ElementsAre(0, 1, 2));
  EXPECT_TRUE(std::isnan(trial.gates().front()));
}

TEST_P(Route, CountsOnlyTheExpertsOfRowsInUse) {
  Runtime runtime = make_runtime();
  for (const int rows : {5, 20}) {
    Values logits{3, 2, 0, 0, 0, 0, 0, 0, 0, 0, 2, 3, 0, 3, 2, 0, 0, 0};
    logits.resize(6 * rows, 1);
    std::vector<AttentionRow> positions(rows);
    positions[1].position = -1;
    const auto sequences = runtime.upload(positions);
    const auto live = runtime.upload(std::vector{3});
    const auto tally = runtime.allocate<std::uint64_t>(6);
    RouteTrial trial(runtime, logits, 6, 2);
    trial.routing.grouping.live_rows = live;
    trial.routing.sequences = sequences;
    trial.routing.tally = tally;

    std::vector<std::int32_t> expected{0, 1, -1, -1, 1, 2};
    expected.resize(2 * rows, -7);
    EXPECT_EQ(trial.run(), expected);
    trial.run();
    EXPECT_THAT(runtime.download(tally), ElementsAre(0, 0, 2, 6, 0, 0));
  }
}

TEST(Routing, RefusesWhatDoesNotFit) {
  const RouteTrial trial(Runtime({.device = Device::cpu}), Values(9 * 4), 4, 2);
  const auto refuses_with = [&](const std::function<void(Routing&)>& change, const char* text) {
    Routing routing = trial.routing;
    change(routing);
    EXPECT_THAT([&] { route(routing); }, refuses<InvalidArgument>(text));
  };
  refuses_with([](Routing& of) { of.grouping.experts = 1; }, "Grouping::choices is 2");
  refuses_with([](Routing& of) { of.grouping.experts = 513; }, "Grouping::experts is 513");
  refuses_with([](Routing& of) { of.grouping.experts = 5; }, "Routing::logits has 144 bytes");
  refuses_with([](Routing& of) { of.grouping.memory = {}; }, "Grouping::memory has 0 bytes");
  refuses_with([](Routing& of) { of.gates = of.chosen.as<float>(); }, "must not overlap");
  refuses_with([](Routing& of) { of.logits = {of.gates, true}; }, "polled only for up to 8 rows");
  refuses_with([](Routing& of) { of.router.scale = std::numeric_limits<float>::infinity(); }, "Router::scale");
}

}  // namespace
}  // namespace everkernel::test
