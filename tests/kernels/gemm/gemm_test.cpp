#include <array>

#include "tests/kernels/gemm/gemm_trial.hpp"
#include "tests/support/executors.hpp"

namespace everkernel::test {
namespace {

using enum DataType;

EVERKERNEL_SUITE(GemmTask);

// Inputs fall on both sides of a block (16), a stage (512) and a single row's slice (4096).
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

// Tests of the same cases ask for the same kernel, so only the first waits for the compiler.
std::vector<GemmTrial> packed_trials(Runtime& runtime, std::span<const GemmCase> cases) {
  std::vector<GemmTrial> trials;
  std::vector<Task> tasks;
  for (const GemmCase& given : cases) {
    const GemmTrial& trial = trials.emplace_back(runtime, given);
    for (const Task& task : trial.packing()) tasks.push_back(task);
    tasks.push_back(gemm(trial.description()));
  }
  runtime.prepare(tasks);
  for (const GemmTrial& trial : trials) {
    for (const Task& task : trial.packing()) runtime.submit(task).wait();
  }
  return trials;
}

void expect_reference(Runtime runtime, std::span<const GemmCase> cases) {
  for (GemmTrial& trial : packed_trials(runtime, cases)) {
    runtime.submit(gemm(trial.description()));
    EXPECT_TRUE(matches(trial.output(), trial.expected())) << trial.name() << " on " << runtime.device().sms << " SMs";
  }
}

TEST_P(GemmTask, MatchesTheReferenceAtAwkwardShapesOnAnyNumberOfSms) {
  for (const int sms : {1, 7, 0}) expect_reference(make_runtime(sms), kPlainCases);
}

TEST_P(GemmTask, MatchesTheReferenceWithEveryFusedPartOnAnyNumberOfSms) {
  for (const int sms : {1, 7, 0}) expect_reference(make_runtime(sms), kFusedCases);
}

TEST_P(GemmTask, WritesOnlyTheLiveRows) {
  Runtime runtime = make_runtime(7);
  for (GemmTrial& trial : packed_trials(runtime, kFusedCases)) {
    for (const int live : {-1, 0, 1, 2, 8, 17, 1000}) {
      const auto live_rows = runtime.upload(std::array{live});
      Gemm description = trial.description();
      description.live_rows = live_rows;
      trial.reset();
      runtime.submit(gemm(description));
      EXPECT_TRUE(matches(trial.output(), trial.expected(live))) << trial.name() << ", " << live << " live";
    }
  }
}

TEST_P(GemmTask, GivesTheSameBitsEveryTime) {
  Runtime runtime = make_runtime();
  for (GemmTrial& trial : packed_trials(runtime, kFusedCases)) {
    runtime.submit(gemm(trial.description()));
    const Values first = trial.output();
    for (int run = 0; run < 3; ++run) {
      trial.reset();
      runtime.submit(gemm(trial.description()));
      EXPECT_TRUE(trial.output() == first) << trial.name();
    }
  }
}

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
  expect_refused([](Gemm& given) { given.rows = 33; }, "Gemm::rows is 33");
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
