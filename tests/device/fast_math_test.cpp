// A type with `fast_math`, beside one without it.
#include <array>
#include <cmath>

#include "tests/support/executors.hpp"

namespace everkernel::test {
namespace {

struct FormulaArguments {
  float x;
  Out<double> results;
};

constexpr const char* kFormulas = R"(
#include <cuda_fp16.h>

__device__ float tan(float2 slope) { return slope.y / slope.x; }

template <bool kFast>
struct Formulas {
  static_assert((&expf != &::expf) == kFast);
  struct Arguments { float x; everkernel::Out<double> results; };

  static __device__ void run(const Arguments& on, everkernel::Tile) {
    const float x = on.x;
    float sine, cosine;
    sincos(x, &sine, &cosine);
    const double results[] = {
        exp(x), exp2(x), exp10(x), log(x), log2(x), log10(x), sin(x), cos(x), tanf(x), tanh(x), sqrt(x), rsqrt(x),
        pow(x, 2.5F), fdividef(3, x), sine, cosine, tan(float2{x, 3}),
        expf(-125 * x), powf(-x, 2 + x - on.x), exp(double(x)), pow(-double(x), 2.0), x / 7};
    for (int i = 0; threadIdx.x == 0 && i < on.results.size(); ++i) on.results[i] = results[i];
  }
};)";

TaskType<FormulaArguments> formulas(bool is_fast) {
  return TaskType<FormulaArguments>({.name = "Formulas",
                                     .source = kFormulas,
                                     .parameters = {is_fast ? "true" : "false"},
                                     .tiles = [](const FormulaArguments&, int) { return 1; },
                                     .fast_math = is_fast});
}

TEST(FastMath, HoldsForOneTypeOfAKernelAndTakesANewEntryOfTheCache) {
  Runtime runtime = compiling_runtime();
  const auto fast = formulas(true);
  runtime.prepare(std::array{fast({}), formulas(false)({})});
  const auto without = [&] {
    runtime.replace_type(fast, {.name = "Formulas", .source = kFormulas, .parameters = {"true"}});
  };
  EXPECT_THAT(without, refuses<CompileError>("Formulas.source:8"));
}

TEST(FastMath, ApproximatesFloatsAndNothingElseOnTheGpu) {
  if (!has_gpu()) GTEST_SKIP() << "There is no GPU.";
  Runtime runtime({.device = Device::gpu});
  constexpr double kX = 0.75;
  const std::vector<double> expected{
      std::exp(kX),      std::exp2(kX), std::pow(10, kX), std::log(kX),  std::log2(kX), std::log10(kX),
      std::sin(kX),      std::cos(kX),  std::tan(kX),     std::tanh(kX), std::sqrt(kX), 1 / std::sqrt(kX),
      std::pow(kX, 2.5), 3 / kX,        std::sin(kX),     std::cos(kX),  3 / kX};
  constexpr std::size_t kTanh = 9;
  const auto results = runtime.allocate<double>(expected.size() + 5);
  const std::array tasks{formulas(true)({kX, results}), formulas(false)({kX, results})};
  runtime.prepare(tasks);

  for (const bool is_fast : {true, false}) {
    runtime.submit(tasks[is_fast ? 0 : 1]);
    const std::vector<double> found = runtime.download(results);
    for (std::size_t i = 0; i < expected.size(); ++i) {
      EXPECT_NEAR(found[i], expected[i], !is_fast ? 1e-6 : i == kTanh ? 1e-3 : 1e-5) << i << ", fast: " << is_fast;
    }
    const double* rest = &found[expected.size()];
    EXPECT_EQ(rest[0] == 0, is_fast);  // The exact result is subnormal.
    EXPECT_EQ(std::isnan(rest[1]), is_fast);
    EXPECT_DOUBLE_EQ(rest[2], std::exp(kX));
    EXPECT_NEAR(rest[3], kX * kX, 1e-6);
    EXPECT_EQ(rest[4], static_cast<float>(kX) / 7);
  }
}

}  // namespace
}  // namespace everkernel::test
