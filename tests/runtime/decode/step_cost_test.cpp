// The estimated time of a step, against what docs/performance.md has measured.
#include "runtime/decode/step_cost.hpp"

#include <gtest/gtest.h>

#include <algorithm>

#include "tests/runtime/decode/fake_device.hpp"

namespace everkernel::test {
namespace {

struct MeasuredPrompt {
  const char* preset;
  int tokens;
  int chunk;
  double milliseconds;
};

TEST(StepCost, IsWithin15PercentOfThePromptsThatWereMeasured) {
  for (const auto& [preset, tokens, chunk, measured] : {MeasuredPrompt{"qwen3-8b", 512, 2048, 15.1},
                                                        {"qwen3-8b", 2048, 2048, 55.9},
                                                        {"qwen3-8b", 8192, 2048, 243.4},
                                                        {"llama-3.2-1b", 128, 2048, 1.58},
                                                        {"llama-3.2-1b", 2048, 2048, 8.642},
                                                        {"smollm2-135m", 512, 2048, 2.2},
                                                        {"smollm2-135m", 6000, 2048, 18},
                                                        {"smollm2-135m", 6000, 127, 141}}) {
    const detail::StepCost cost = cost_on_h100(preset);
    double seconds = 0;
    for (int at = 0; at < tokens; at += chunk) seconds += cost.seconds(cost.with({}, at, std::min(chunk, tokens - at)));
    EXPECT_NEAR(1e3 * seconds, measured, 0.15 * measured) << preset << ", " << tokens << " in chunks of " << chunk;
  }
}

struct MeasuredStep {
  const char* preset;
  int requests;
  int context;
  double milliseconds;
};

TEST(StepCost, IsWithin15PercentOfTheWideStepsThatWereMeasured) {
  for (const auto& [preset, requests, context, measured] : {MeasuredStep{"qwen3-8b", 32, 96, 4.75},
                                                            {"qwen3-8b", 32, 1088, 6.18},
                                                            {"qwen3-8b", 64, 96, 5.99},
                                                            {"qwen3-8b", 128, 96, 7.35},
                                                            {"llama-3.2-1b", 32, 96, 1.04}}) {
    const detail::StepCost cost = cost_on_h100(preset);
    detail::StepLoad load;
    for (int i = 0; i < requests; ++i) load = cost.with(load, context, 1);
    EXPECT_NEAR(1e3 * cost.seconds(load), measured, 0.15 * measured) << preset << ", " << requests << " requests";
  }
}

TEST(StepCost, CountsEachSequencesStateAndTheLongestRunOfRows) {
  ModelInfo model = Model::inspect("qwen3.5-9b");
  const auto seconds = [&](int sequences, int rows) {
    const detail::StepCost cost(model, {.kind = Device::gpu, .sms = 132, .architecture = 90});
    detail::StepLoad load;
    for (int i = 0; i < sequences; ++i) load = cost.with(load, 0, rows);
    return cost.seconds(load);
  };
  const double talkers = seconds(64, 1);
  const double prompt = seconds(1, 2048);
  model.state_bytes = 0;
  EXPECT_NEAR(talkers - seconds(64, 1), 64 * 2 * 53.9e6 / 3140e9, 2e-5);
  EXPECT_NEAR(prompt - seconds(1, 2048), 2048 * 24 * 0.3e-6, 1e-4);
}

TEST(StepCost, StopsGrowingWithThePositionAtTheWindow) {
  ModelInfo model = Model::inspect("llama-3.2-1b");
  std::ranges::fill(model.windows, 1024);
  const detail::StepCost cost(model, {.kind = Device::gpu, .sms = 132, .architecture = 90});
  const auto seconds_at = [&](int position) { return cost.seconds(cost.with({}, position, 256)); };
  EXPECT_LT(seconds_at(0), seconds_at(1024));
  EXPECT_EQ(seconds_at(1024), seconds_at(100'000));
}

}  // namespace
}  // namespace everkernel::test
