// Products whose matrices are chosen on the device.
#include <everkernel/experts.hpp>

#include <deque>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "tests/kernels/experts/grouped_trial.hpp"
#include "tests/support/executors.hpp"

namespace everkernel::test {
namespace {

EVERKERNEL_SUITE(GroupedProduct);

void expect_reference(Runtime runtime, std::deque<GroupedTrial>& trials) {
  Graph graph;
  for (const GroupedTrial& trial : trials) graph.add(trial.tasks());
  runtime.submit(runtime.compile(graph)).wait();
  for (std::size_t i = 0; i < trials.size(); ++i) EXPECT_TRUE(matches(trials[i].output(), trials[i].expected())) << i;
}

/// A gated stack as a layer's first product, and a plain one as its second and on its own. The columns fill no whole
/// unit or batch, and the plain one's outputs no whole strip or item.
void expect_reference_products(const Runtime& runtime, StackCase format) {
  const auto shaped = [&](int experts, int inputs, int outputs, bool gated) {
    format.experts = experts;
    format.inputs = inputs;
    format.outputs = outputs;
    format.gated = gated;
    return format;
  };
  const TrialStack up(runtime, shaped(4, 296, 72, true));
  const TrialStack down(runtime, shaped(12, 136, 152, false));
  std::deque<GroupedTrial> trials;
  for (const auto& [rows, live] : {std::pair(1, 1), {8, 7}, {9, 0}, {11, 11}, {48, 45}}) {
    const bool bias = rows != 1;
    trials.emplace_back(
        runtime, up,
        GroupedCase{
            .rows = rows, .choices = 3, .norm = rows != 48, .bias = bias, .rounds_output = true, .live_rows = live});
    trials.emplace_back(runtime, down,
                        GroupedCase{.rows = rows,
                                    .choices = rows == 8 ? kMostChoices : 2,
                                    .input_per_choice = true,
                                    .bias = bias,
                                    .mixes = true,
                                    .live_rows = live});
  }
  trials.emplace_back(runtime, down, GroupedCase{.rows = 3, .choices = 2, .rounds_output = true});
  trials.emplace_back(runtime, down, GroupedCase{.rows = 3, .choices = 2, .norm = true, .mixes = true, .live_rows = 0});
  expect_reference(runtime, trials);
}

TEST_P(GroupedProduct, AgreesWithTheReferenceInPlainFp16) {
  expect_reference_products(make_runtime(), {.type = DataType::fp16});
}

TEST_P(GroupedProduct, AgreesWithTheReferenceInTwelveBits) {
  expect_reference_products(make_runtime(), {.compressed = true});
}

TEST_P(GroupedProduct, AgreesWithTheReferenceInInt4) {
  expect_reference_products(make_runtime(), {.quantization = Quantization::int4, .group = 32});
}

TEST_P(GroupedProduct, AgreesWithTheReferenceInFp8) {
  expect_reference_products(make_runtime(), {.quantization = Quantization::fp8});
}

TEST_P(GroupedProduct, AgreesWithTheReferenceInNvfp4) {
  expect_reference_products(make_runtime(), {.quantization = Quantization::nvfp4});
}

TEST_P(GroupedProduct, AgreesWithTheReferenceInMxfp4WithAClampedGate) {
  expect_reference_products(make_runtime(), {.quantization = Quantization::mxfp4, .swiglu_limit = 1.5F});
}

TEST_P(GroupedProduct, AgreesWithTheReferenceForLongRowsAndLargeGroups) {
  for (const StackCase& format : {StackCase{.compressed = true}, StackCase{.quantization = Quantization::mxfp4}}) {
    Runtime runtime = make_runtime();
    std::deque<TrialStack> stacks;
    std::deque<GroupedTrial> trials;
    const auto add = [&](int inputs, int rows, int choices) {
      StackCase shaped = format;
      shaped.experts = 4;
      shaped.inputs = inputs;
      shaped.outputs = 24;
      trials.emplace_back(runtime, stacks.emplace_back(runtime, shaped),
                          GroupedCase{.rows = rows, .choices = choices, .input_per_choice = true, .mixes = true});
    };
    // A warp holds the input of 1 to 8 of its units, and the last needs it in two slices.
    for (const int inputs : {768, 1480, 2880, 5128}) add(inputs, 5, 3);
    // The first expert gets over half of the pairs: groups of each height, and more than one.
    for (const int rows : {90, 150, 250}) add(72, rows, 2);
    expect_reference(runtime, trials);
  }
}

TEST_P(GroupedProduct, GivesTheSameBitsOnAnyNumberOfSms) {
  for (const int rows : {8, 50}) {
    const auto output_on = [&](int sms) {
      Runtime runtime = make_runtime(sms);
      const TrialStack stack(runtime, {5, 72, 48});
      GroupedTrial trial(runtime, stack, {.rows = rows, .choices = 4, .mixes = true});
      Graph graph;
      graph.add(trial.tasks());
      runtime.submit(runtime.compile(graph)).wait();
      return trial.output();
    };
    EXPECT_EQ(output_on(1), output_on(0)) << rows;
  }
}

TEST_P(GroupedProduct, RunsTheExampleOfTheGuide) {
  Runtime runtime = make_runtime();
  const int rows = 2, experts = 4, inputs = 64, outputs = 16;
  PackedMatrix matrix{.rows = outputs, .columns = inputs};
  const auto packed = runtime.allocate<void>(experts * packed_bytes(matrix));
  std::vector<PackedMatrix> stack;
  std::vector<Buffer<float>> sources;
  Graph graph;
  for (int expert = 0; expert < experts; ++expert) {
    matrix.data = packed.slice(expert * packed_bytes(matrix), packed_bytes(matrix));
    sources.push_back(runtime.upload(std::vector(outputs * inputs, static_cast<float>(expert))));
    graph.add(pack(stack.emplace_back(matrix), sources.back()));
  }

  const auto chosen = runtime.upload(std::vector{3, 1});
  const auto groups = runtime.allocate<void>(rows * grouping_row_bytes(1));
  const auto x = runtime.upload(std::vector(rows * inputs, Bf16(1.0F)));
  const auto y = runtime.allocate<float>(rows * outputs);
  const Grouping grouping{.rows = rows, .choices = 1, .experts = experts, .memory = groups};
  graph.add(group_choices(grouping, chosen));
  graph.add(grouped_gemm({.weights = stack, .grouping = grouping, .input = x, .output = y}));
  runtime.submit(runtime.compile(graph)).wait();

  std::vector<float> expected(outputs, 192);
  expected.resize(rows * outputs, 64);
  EXPECT_EQ(runtime.download(y), expected);
}

TEST(GroupedKernel, FitsTheLargestStagesIntoAGpuWithLittleSharedMemory) {
  Runtime runtime({.device = Device::cpu, .check_architecture = 86});
  const TrialStack stack(runtime, {.experts = 3, .inputs = 128, .outputs = 16, .quantization = Quantization::nvfp4});
  const GroupedTrial trial(runtime, stack, {.rows = 8, .choices = kMostChoices, .mixes = true});
  EXPECT_NO_THROW(runtime.prepare(trial.tasks()));
}

TEST(GroupedGemmDescription, IsRefusedIfItDoesNotFit) {
  const Runtime runtime({.device = Device::cpu});
  const TrialStack stack(runtime, {3, 16, 16});
  const GroupedTrial trial(runtime, stack, {.rows = 9, .choices = 2, .mixes = true});
  const auto refuses_with = [&](const std::function<void(GroupedGemm&)>& change, const std::string& text) {
    GroupedGemm gemm = trial.description();
    change(gemm);
    EXPECT_THAT([&] { grouped_gemm(gemm); }, refuses<InvalidArgument>(text));
  };
  refuses_with([](GroupedGemm& of) { of.weights.clear(); }, "has 0 matrices");
  refuses_with([](GroupedGemm& of) { std::swap(of.weights[1], of.weights[2]); }, "evenly spaced");
  refuses_with([](GroupedGemm& of) { of.weights[2].type = DataType::fp16; }, "one shape and format");
  refuses_with([](GroupedGemm& of) { of.input.type = DataType::fp16; }, "must have the weights' type");
  refuses_with([](GroupedGemm& of) { of.input_per_choice = true; }, "GroupedGemm::input has 288 bytes");
  refuses_with([](GroupedGemm& of) { of.norm = of.gates; }, "needs an input of fp32");
  refuses_with([](GroupedGemm& of) { of.swiglu_limit = 7; }, "for gated weights and SiLU");
  refuses_with([](GroupedGemm& of) { of.gates = {}; }, "residual needs gates");
  refuses_with([](GroupedGemm& of) { of.output.type = DataType::bf16; }, "output must be fp32");
  refuses_with([](GroupedGemm& of) { of.temporary = {}; }, "temporary has 0 bytes");
  refuses_with([](GroupedGemm& of) { of.output.data = of.temporary; }, "must not overlap");
  refuses_with([](GroupedGemm& of) { of.hands_off = true; }, "only for up to 8 rows");
}

}  // namespace
}  // namespace everkernel::test
