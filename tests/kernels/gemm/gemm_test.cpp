#include <array>
#include <functional>

#include "kernels/gemm/links.hpp"
#include "tests/kernels/gemm/gemm_trial.hpp"
#include "tests/support/executors.hpp"

namespace everkernel::test {
namespace {

using enum DataType;

EVERKERNEL_SUITE(GemmTask);

// Inputs fall on both sides of a block (16), a stage (512) and a slice (2048 to 8192).
constexpr std::array<GemmCase, 12> kPlainCases{{
    {.rows = 1, .inputs = 8, .outputs = 1},
    {.rows = 1, .inputs = 520, .outputs = 2503, .weights = fp16, .input = fp16, .output = fp16},
    {.rows = 1, .inputs = 4096, .outputs = 33, .input = bf16, .constant_weights = true},
    {.rows = 1, .inputs = 8712, .outputs = 147, .source = fp32},
    {.rows = 3, .inputs = 24, .outputs = 17, .weights = fp16, .input = bf16, .source = fp32},
    {.rows = 3, .inputs = 4104, .outputs = 147, .input = bf16, .output = bf16},
    {.rows = 8, .inputs = 1024, .outputs = 16, .source = fp16},
    {.rows = 8, .inputs = 1544, .outputs = 115, .weights = fp16, .input = fp16},
    {.rows = 9, .inputs = 504, .outputs = 301, .output = fp16},
    {.rows = 20, .inputs = 528, .outputs = 79, .weights = fp16, .source = bf16},
    {.rows = 32, .inputs = 72, .outputs = 2503, .input = bf16},
    {.rows = 32, .inputs = 4616, .outputs = 83, .weights = fp16, .constant_weights = true},
}};

constexpr std::array<GemmCase, 12> kFusedCases{{
    {.rows = 1, .inputs = 584, .outputs = 45, .norm = true},
    {.rows = 1, .inputs = 4104, .outputs = 40, .output = bf16, .norm = true, .bias = true, .gated = true},
    {.rows = 1, .inputs = 1544, .outputs = 147, .input = bf16, .residual = true, .in_place = true},
    {.rows = 1, .inputs = 40, .outputs = 136, .weights = fp16, .gated = true, .residual = true},
    {.rows = 3, .inputs = 136, .outputs = 45, .bias = true},
    {.rows = 3, .inputs = 2056, .outputs = 72, .weights = fp16, .output = fp16, .norm = true, .gated = true},
    {.rows = 8, .inputs = 1032, .outputs = 147, .input = bf16, .bias = true, .residual = true, .in_place = true},
    {.rows = 8, .inputs = 24, .outputs = 8, .gated = true},
    {.rows = 9, .inputs = 1032, .outputs = 147, .input = fp16, .output = bf16, .norm = true, .residual = true},
    {.rows = 32, .inputs = 264, .outputs = 77, .weights = fp16, .norm = true, .bias = true},
    {.rows = 32, .inputs = 1544, .outputs = 51, .input = bf16, .residual = true, .in_place = true},
    {.rows = 32, .inputs = 4104, .outputs = 24, .norm = true, .bias = true, .gated = true, .residual = true},
}};

using enum Quantization;

constexpr std::array<GemmCase, 10> kQuantisedCases{{
    {.rows = 1, .inputs = 4096, .outputs = 147, .norm = true, .quantization = int4},
    {.rows = 1,
     .inputs = 576,
     .outputs = 40,
     .weights = fp16,
     .norm = true,
     .gated = true,
     .quantization = int4,
     .group = 64},
    {.rows = 1, .inputs = 14336, .outputs = 33, .input = bf16, .residual = true, .quantization = int4, .group = 32},
    {.rows = 1, .inputs = 1032, .outputs = 301, .bias = true, .quantization = fp8, .activation = Activation::gelu_tanh},
    {.rows = 1, .inputs = 8320, .outputs = 48, .weights = fp16, .quantization = fp8},
    {.rows = 5, .inputs = 2176, .outputs = 72, .norm = true, .gated = true, .quantization = int4},
    {.rows = 8, .inputs = 4224, .outputs = 147, .weights = fp16, .input = fp16, .quantization = int4, .group = 32},
    {.rows = 8, .inputs = 136, .outputs = 24, .gated = true, .quantization = fp8, .activation = Activation::gelu_tanh},
    {.rows = 20, .inputs = 2312, .outputs = 79, .weights = fp16, .norm = true, .quantization = fp8},
    {.rows = 32, .inputs = 64, .outputs = 16, .quantization = int4, .group = 64, .activation = Activation::silu},
}};

// On 1, 7 and all SMs these reach every height of an item, split and whole.
constexpr std::array<GemmCase, 7> kWideCases{{
    {.rows = 64, .inputs = 72, .outputs = 33},
    {.rows = 65, .inputs = 8, .outputs = 1, .input = bf16},
    {.rows = 67, .inputs = 4104, .outputs = 51, .norm = true, .bias = true, .residual = true, .in_place = true},
    {.rows = 128, .inputs = 2560, .outputs = 48, .output = bf16, .norm = true, .gated = true},
    {.rows = 190, .inputs = 264, .outputs = 144, .input = bf16, .output = bf16, .bias = true},
    {.rows = 256, .inputs = 136, .outputs = 131, .output = fp16, .activation = Activation::gelu_tanh},
    {.rows = 509, .inputs = 128, .outputs = 72, .output = bf16, .bias = true, .gated = true, .residual = true},
}};

// Each format is a variant that is slow to compile, so each has a kernel and a test of its own.
constexpr std::array<GemmCase, 7> kWideFormats{{
    {.rows = 1030,
     .inputs = 40,
     .outputs = 272,
     .weights = fp16,
     .output = fp16,
     .norm = true,
     .constant_weights = true},
    {.rows = 250, .inputs = 392, .outputs = 80, .quantization = int4},
    {.rows = 100, .inputs = 2176, .outputs = 24, .norm = true, .gated = true, .quantization = int4},
    {.rows = 180, .inputs = 288, .outputs = 35, .weights = fp16, .quantization = int4, .group = 32},
    {.rows = 256, .inputs = 264, .outputs = 48, .output = bf16, .quantization = fp8},
    {.rows = 65, .inputs = 136, .outputs = 45, .constant_weights = true},
    {.rows = 70, .inputs = 1160, .outputs = 45, .weights = fp16, .quantization = fp8},
}};

void run(Runtime& runtime, const Gemm& description) {
  for (const Task& task : gemm(description)) runtime.submit(task);
}

// Tests of the same cases ask for the same kernel, so only the first waits for the compiler.
std::vector<GemmTrial> packed_trials(Runtime& runtime, std::span<const GemmCase> cases) {
  std::vector<GemmTrial> trials;
  std::vector<Task> tasks;
  for (const GemmCase& given : cases) {
    const GemmTrial& trial = trials.emplace_back(runtime, given);
    for (const Task& task : trial.packing()) tasks.push_back(task);
    for (const Task& task : gemm(trial.description())) tasks.push_back(task);
  }
  runtime.prepare(tasks);
  for (const GemmTrial& trial : trials) {
    for (const Task& task : trial.packing()) runtime.submit(task).wait();
  }
  return trials;
}

void expect_reference(Runtime runtime, std::span<const GemmCase> cases) {
  for (GemmTrial& trial : packed_trials(runtime, cases)) {
    run(runtime, trial.description());
    EXPECT_TRUE(matches(trial.output(), trial.expected())) << trial.name() << " on " << runtime.device().sms << " SMs";
  }
}

TEST_P(GemmTask, MatchesTheReferenceAtAwkwardShapesOnAnyNumberOfSms) {
  for (const int sms : {1, 7, 0}) expect_reference(make_runtime(sms), kPlainCases);
}

TEST_P(GemmTask, MatchesTheReferenceWithEveryFusedPartOnAnyNumberOfSms) {
  for (const int sms : {1, 7, 0}) expect_reference(make_runtime(sms), kFusedCases);
}

TEST_P(GemmTask, UnpacksQuantisedWeightsExactly) {
  for (const int sms : {1, 0}) expect_reference(make_runtime(sms), kQuantisedCases);
}

void expect_only_live_rows(Runtime runtime, std::span<const GemmCase> cases, std::initializer_list<int> counts) {
  for (GemmTrial& trial : packed_trials(runtime, cases)) {
    for (const int live : counts) {
      const auto live_rows = runtime.upload(std::array{live});
      Gemm description = trial.description();
      description.live_rows = live_rows;
      trial.reset();
      run(runtime, description);
      EXPECT_TRUE(matches(trial.output(), trial.expected(live))) << trial.name() << ", " << live << " live";
    }
  }
}

void expect_same_bits(Runtime runtime, std::span<const GemmCase> cases) {
  for (GemmTrial& trial : packed_trials(runtime, cases)) {
    run(runtime, trial.description());
    const Values first = trial.output();
    for (int again = 0; again < 3; ++again) {
      trial.reset();
      run(runtime, trial.description());
      EXPECT_TRUE(trial.output() == first) << trial.name();
    }
  }
}

TEST_P(GemmTask, WritesOnlyTheLiveRows) {
  expect_only_live_rows(make_runtime(7), kFusedCases, {-1, 0, 1, 2, 8, 17, 1000});
}

TEST_P(GemmTask, GivesTheSameBitsEveryTime) { expect_same_bits(make_runtime(), kFusedCases); }

EVERKERNEL_SUITE(MediumGemm);

// With a scratch, over 8 rows. Inputs fall on both sides of a warp's share (64) and of a chunk (512), and on one SM the
// strips on both sides of a group (4 or 8).
constexpr std::array<GemmCase, 7> kMediumCases{{
    {.rows = 9, .inputs = 8, .outputs = 1, .scratch = true},
    {.rows = 16, .inputs = 520, .outputs = 2503, .input = bf16, .output = fp16, .scratch = true},
    {.rows = 17,
     .inputs = 4104,
     .outputs = 51,
     .norm = true,
     .bias = true,
     .residual = true,
     .in_place = true,
     .scratch = true},
    {.rows = 25, .inputs = 1024, .outputs = 80, .input = bf16, .output = bf16, .bias = true, .scratch = true},
    {.rows = 32, .inputs = 1544, .outputs = 56, .output = bf16, .norm = true, .gated = true, .scratch = true},
    {.rows = 32, .inputs = 72, .outputs = 40, .bias = true, .gated = true, .residual = true, .scratch = true},
    {.rows = 12,
     .inputs = 584,
     .outputs = 147,
     .weights = fp16,
     .norm = true,
     .constant_weights = true,
     .activation = Activation::gelu_tanh,
     .scratch = true},
}};

constexpr std::array<GemmCase, 5> kMediumFormats{{
    {.rows = 32, .inputs = 2176, .outputs = 72, .norm = true, .gated = true, .quantization = int4, .scratch = true},
    {.rows = 9, .inputs = 640, .outputs = 115, .residual = true, .quantization = int4, .group = 64, .scratch = true},
    {.rows = 20, .inputs = 1056, .outputs = 35, .weights = fp16, .quantization = int4, .group = 32, .scratch = true},
    {.rows = 30, .inputs = 1160, .outputs = 147, .bias = true, .quantization = fp8, .scratch = true},
    {.rows = 16, .inputs = 136, .outputs = 45, .weights = fp16, .norm = true, .quantization = fp8, .scratch = true},
}};

TEST_P(MediumGemm, MatchesTheReferenceOnAnyNumberOfSms) {
  for (const int sms : {1, 7, 0}) expect_reference(make_runtime(sms), kMediumCases);
}

TEST_P(MediumGemm, UnpacksQuantisedWeightsExactly) {
  for (const int sms : {1, 0}) expect_reference(make_runtime(sms), kMediumFormats);
}

// Only a large matrix takes so few rows to the medium GEMM. On 7 SMs a tile has several groups of strips.
TEST_P(MediumGemm, TakesUpToEightRowsOfALargeMatrix) {
  constexpr std::array<GemmCase, 2> kCases{{
      {.rows = 2, .inputs = 3592, .outputs = 3075, .norm = true, .bias = true, .scratch = true},
      {.rows = 8,
       .inputs = 3072,
       .outputs = 1536,
       .output = bf16,
       .gated = true,
       .quantization = int4,
       .scratch = true},
  }};
  Runtime runtime = make_runtime(7);
  for (GemmTrial& trial : packed_trials(runtime, kCases)) {
    ASSERT_EQ(detail::kind_of(trial.description()), detail::GemmKind::medium);
    run(runtime, trial.description());
    EXPECT_TRUE(matches(trial.output(), trial.expected())) << trial.name();
  }
}

TEST_P(MediumGemm, WritesOnlyTheLiveRows) { expect_only_live_rows(make_runtime(7), kMediumCases, {0, 1, 10, 1000}); }

TEST_P(MediumGemm, GivesTheSameBitsEveryTime) { expect_same_bits(make_runtime(), kMediumCases); }

EVERKERNEL_SUITE(WideGemm);

TEST_P(WideGemm, MatchesTheReferenceOnAnyNumberOfSms) {
  for (const int sms : {1, 7, 0}) expect_reference(make_runtime(sms), kWideCases);
}

void expect_wide_format(const std::function<Runtime(int)>& make_runtime, Quantization quantization) {
  for (const GemmCase& given : kWideFormats) {
    if (given.quantization != quantization) continue;
    for (const int sms : {1, 0}) expect_reference(make_runtime(sms), {&given, 1});
  }
}

TEST_P(WideGemm, TakesConstantAndFp16Weights) {
  expect_wide_format([&](int sms) { return make_runtime(sms); }, none);
}
TEST_P(WideGemm, TakesInt4Weights) {
  expect_wide_format([&](int sms) { return make_runtime(sms); }, int4);
}
TEST_P(WideGemm, TakesFp8Weights) {
  expect_wide_format([&](int sms) { return make_runtime(sms); }, fp8);
}

TEST_P(GemmTask, TakesMxfp4WeightsAtEveryWidth) {
  constexpr std::array<GemmCase, 4> kCases{{
      {.rows = 3, .inputs = 296, .outputs = 35, .weights = fp16, .input = fp16, .quantization = mxfp4},
      {.rows = 12, .inputs = 296, .outputs = 40, .norm = true, .gated = true, .quantization = mxfp4, .scratch = true},
      {.rows = 70, .inputs = 296, .outputs = 35, .quantization = mxfp4},
      {.rows = 70, .inputs = 136, .outputs = 24, .weights = fp16, .quantization = mxfp4},
  }};
  expect_reference(make_runtime(), kCases);
}

TEST_P(GemmTask, TakesNvfp4WeightsAtEveryWidth) {
  constexpr std::array<GemmCase, 6> kCases{{
      {.rows = 1, .inputs = 2344, .outputs = 35, .norm = true, .quantization = nvfp4},
      {.rows = 3, .inputs = 296, .outputs = 35, .weights = fp16, .input = fp16, .quantization = nvfp4},
      {.rows = 12, .inputs = 296, .outputs = 40, .norm = true, .gated = true, .quantization = nvfp4, .scratch = true},
      {.rows = 30, .inputs = 1160, .outputs = 35, .weights = fp16, .quantization = nvfp4, .scratch = true},
      {.rows = 70, .inputs = 296, .outputs = 35, .quantization = nvfp4},
      {.rows = 70, .inputs = 136, .outputs = 24, .weights = fp16, .quantization = nvfp4},
  }};
  expect_reference(make_runtime(), kCases);
}

TEST_P(WideGemm, WritesOnlyTheLiveRows) { expect_only_live_rows(make_runtime(), kWideCases, {0, 1, 66}); }

TEST_P(WideGemm, GivesTheSameBitsEveryTime) { expect_same_bits(make_runtime(), kWideCases); }

TEST_P(GemmTask, WaitsForWeightsThatTheSameProgramPacks) {
  Runtime runtime = make_runtime();
  packed_trials(runtime, kFusedCases);
  std::vector<GemmTrial> trials;
  Graph graph;
  for (const GemmCase& given : kFusedCases) {
    const GemmTrial& trial = trials.emplace_back(runtime, given);
    for (const Task& task : trial.packing()) graph.add(task);
    graph.add(gemm(trial.description()));
  }
  runtime.submit(runtime.compile(graph)).wait();
  for (GemmTrial& trial : trials) EXPECT_TRUE(matches(trial.output(), trial.expected())) << trial.name();
}

class GemmRefusal : public ::testing::Test {
 protected:
  void expect_refused(void (*spoil)(Gemm&), const std::string& text) const {
    Gemm description = trial.description();
    spoil(description);
    EXPECT_THAT([&] { gemm(description); }, refuses<InvalidArgument>(text));
  }

  GemmTrial trial{Runtime({.device = Device::cpu, .sms = 1}),
                  {.rows = 2, .inputs = 24, .outputs = 24, .norm = true, .bias = true, .residual = true}};
};

TEST_F(GemmRefusal, NamesASizeOutOfRange) {
  expect_refused([](Gemm& given) { given.rows = 0; }, "Gemm::rows is 0");
  expect_refused([](Gemm& given) { given.weights.columns = 20; }, "multiple of 8");
  expect_refused([](Gemm& given) { given.weights.rows = -1; }, "PackedMatrix::rows is -1");
  expect_refused([](Gemm& given) { given.weights.gated = true; }, "gated");
  expect_refused([](Gemm& given) { given.weights.type = fp32; }, "bf16 or fp16");
  expect_refused([](Gemm& given) { given.norm_epsilon = -1; }, "Gemm::norm_epsilon");
}

TEST_F(GemmRefusal, NamesABufferThatIsShortOrMisaligned) {
  expect_refused([](Gemm& given) { given.weights.data = given.weights.data.slice(16); }, "PackedMatrix::data has");
  expect_refused([](Gemm& given) { given.input.data = given.input.data.slice(8); }, "Gemm::input has");
  expect_refused([](Gemm& given) { given.output.data = given.output.data.slice(8); }, "Gemm::output has");
  expect_refused([](Gemm& given) { given.norm = given.norm.slice(2); }, "Gemm::norm has");
  expect_refused([](Gemm& given) { given.bias = given.bias.slice(2); }, "Gemm::bias has");
  expect_refused([](Gemm& given) { given.residual = given.residual.slice(2); }, "Gemm::residual has");
  expect_refused([](Gemm& given) { given.rows = 1, given.input.data = given.input.data.slice(4); },
                 "Gemm::input must be aligned");
}

TEST_F(GemmRefusal, NamesTheScratchThatManyRowsNeed) {
  const GemmTrial many(Runtime({.device = Device::cpu, .sms = 1}), {.rows = kMaxRows + 1, .inputs = 24, .outputs = 24});
  Gemm description = many.description();
  description.scratch = {};
  EXPECT_THAT([&] { gemm(description); }, refuses<InvalidArgument>("Gemm::scratch has"));
}

TEST_F(GemmRefusal, NamesBuffersThatOverlap) {
  expect_refused([](Gemm& given) { given.input.data = given.output.data; }, "Gemm::input");
  expect_refused([](Gemm& given) { given.rows = 1, given.residual = given.output.data.as<float>().slice(2); },
                 "Gemm::residual");
}

TEST_F(GemmRefusal, PackTakesOnlyWholeRowsInsideTheMatrix) {
  const Gemm given = trial.description();
  EXPECT_THAT([&] { pack(given.weights, {given.input.data.slice(8), fp32}); }, refuses<InvalidArgument>("whole rows"));
  EXPECT_THAT([&] { pack(given.weights, given.input, 23); }, refuses<InvalidArgument>("up to 1 whole rows"));
  EXPECT_THAT([&] { pack(given.weights, given.input, -1); }, refuses<InvalidArgument>("first row"));
}

}  // namespace
}  // namespace everkernel::test
