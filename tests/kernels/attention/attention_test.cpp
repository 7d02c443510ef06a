#include <array>
#include <cmath>

#include "tests/kernels/attention/attention_trial.hpp"
#include "tests/support/executors.hpp"

namespace everkernel::test {
namespace {

// Groups of 1, 3, 4, 7 and 12.
constexpr std::array<AttentionShape, 6> kShapes{{{3, 3, 10, DataType::fp16},
                                                 {6, 2, 24, DataType::bf16},
                                                 {8, 2, 64, DataType::bf16},
                                                 {7, 1, 128, DataType::fp16},
                                                 {12, 1, 256, DataType::bf16},
                                                 {24, 2, 10, DataType::fp16}}};
constexpr AttentionShape kFewRowsShape = kShapes[1];
constexpr int kFewRows = 3;

EVERKERNEL_SUITE(AttentionTask);

// Every test asks for the same kernel, so only the first waits for the compiler.
Runtime prepared(Runtime runtime) {
  std::vector<Task> tasks;
  const auto add = [&](const AttentionShape& shape, int rows) {
    for (const Task& task : attention(AttentionTrial(runtime, shape, 1, true).description(rows))) tasks.push_back(task);
  };
  for (const AttentionShape& shape : kShapes) add(shape, 1), add(shape, kMaxRows);
  add(kFewRowsShape, kFewRows);
  runtime.prepare(tasks);
  return runtime;
}

std::vector<AttentionRow> run_of(int first_position, int count) {
  std::vector<AttentionRow> rows(kMaxRows, {-1, 0});
  for (int i = 0; i < count; ++i) rows[i].position = first_position + i;
  return rows;
}

TEST_P(AttentionTask, OneRowAtATimeMatchesTheReferenceAcrossPageEnds) {
  const Runtime runtime = prepared(make_runtime());
  for (const AttentionShape& shape : kShapes) {
    for (const bool rope : {true, false}) {
      AttentionTrial trial(runtime, shape, 4, rope);
      for (int position = 0; position < 18; ++position) ASSERT_TRUE(trial.step({{position, 1}}));
    }
  }
}

TEST_P(AttentionTask, RowsOfOneSequenceSeeEachOtherCausally) {
  const Runtime runtime = prepared(make_runtime());
  for (const AttentionShape& shape : kShapes) {
    for (const bool rope : {true, false}) {
      AttentionTrial trial(runtime, shape, 3, rope);
      EXPECT_TRUE(trial.step(run_of(0, 5)));
      EXPECT_TRUE(trial.step(run_of(5, 32)));
      EXPECT_TRUE(trial.step({{37, 0}}));
    }
  }
}

TEST_P(AttentionTask, SequencesOfManyLengthsShareAStepWithUnusedRowsOnAnyNumberOfSms) {
  for (const int sms : {1, 7, 0}) {
    const Runtime runtime = prepared(make_runtime(sms));
    for (const AttentionShape& shape : kShapes) {
      AttentionTrial trial(runtime, shape, 25, true);
      // An unused row's first page is nowhere.
      std::vector<AttentionRow> rows(kMaxRows, {-7, 1 << 30});
      rows[1] = {299, 0}, rows[2] = {0, 19}, rows[8] = {15, 20}, rows[9] = {16, 21};
      rows[30] = {20, 23}, rows[31] = {19, 23};
      for (const int row : {1, 8, 9, 31}) trial.fill(rows[row].first_page, rows[row].position);
      EXPECT_TRUE(trial.step(rows));
      EXPECT_TRUE(trial.step({{300, 0}}));
      EXPECT_TRUE(trial.step({{-1, 1 << 30}}));
      EXPECT_TRUE(trial.step(run_of(0, 0)));
    }
  }
}

// The contexts shrink, so the cache also holds the stale tokens of a longer one.
TEST_P(AttentionTask, LongContextsMatchTheReferenceAndRepeatBitForBit) {
  for (const int sms : {7, 0}) {
    const Runtime runtime = prepared(make_runtime(sms));
    for (const AttentionShape& shape : kShapes) {
      const int longest = shape.head_dim > 64 ? 1100 : 4500;
      AttentionTrial trial(runtime, shape, longest / kPageTokens + 1, true);
      trial.fill(0, longest);
      EXPECT_TRUE(trial.step(run_of(longest - 1, 2)));
      for (const int position : {longest, 1024, 1023, 512, 511, 128}) {
        EXPECT_TRUE(trial.step({{position, 0}}));
        EXPECT_TRUE(trial.repeats()) << "heads of " << shape.head_dim << " at position " << position;
      }
    }
  }
}

TEST_P(AttentionTask, LongAndShortContextsShareAStepAndTheScratch) {
  AttentionTrial trial(prepared(make_runtime()), kFewRowsShape, 260, true);
  trial.fill(0, 3000);
  trial.fill(200, 900);
  EXPECT_TRUE(trial.step({{3000, 0}, {0, 259}, {900, 200}}));
  EXPECT_TRUE(trial.repeats());
  EXPECT_TRUE(trial.step({{3001, 0}}));
  EXPECT_TRUE(trial.step({{-1, 0}, {3002, 0}, {3003, 0}}));
}

TEST_P(AttentionTask, ScoresTooLargeForAnExponentialTakeTheGivenScale) {
  AttentionTrial trial(prepared(make_runtime()), kShapes[0], 60, false, 12);
  trial.fill(0, 900);
  EXPECT_TRUE(trial.step({{900, 0}}));
  EXPECT_TRUE(trial.step(run_of(901, 4)));
}

TEST_P(AttentionTask, ACopiedPageCarriesItsTokens) {
  AttentionTrial trial(prepared(make_runtime()), kShapes[1], 2, true);
  EXPECT_TRUE(trial.step(run_of(0, 9)));
  trial.copy_page(0, 1);
  EXPECT_TRUE(trial.step({{9, 0}, {9, 1}, {10, 1}}));
}

TEST(AttentionRefusal, NamesTheFieldAtFault) {
  const AttentionTrial trial(Runtime({.device = Device::cpu, .sms = 1}), kShapes[1], 1, true);
  const auto expect_refused = [&](void (*spoil)(Attention&), const std::string& text) {
    Attention description = trial.description(kMaxRows);
    spoil(description);
    EXPECT_THAT([&] { attention(description); }, refuses<InvalidArgument>(text));
  };
  expect_refused([](Attention& given) { given.rows = 0; }, "Attention::rows is 0");
  expect_refused([](Attention& given) { given.rows = 65537; }, "Attention::rows is 65537");
  expect_refused([](Attention& given) { given.shape.kv_heads = 0; }, "kv_heads is 0");
  expect_refused([](Attention& given) { given.shape.kv_heads = 4; }, "does not divide");
  expect_refused([](Attention& given) { given.shape.head_dim = 23; }, "must be even");
  expect_refused([](Attention& given) { given.shape.head_dim = 258; }, "head_dim is 258");
  expect_refused([](Attention& given) { given.shape.type = DataType::fp32; }, "bf16 or fp16");
  expect_refused([](Attention& given) { given.scale = std::nanf(""); }, "Attention::scale");
  expect_refused([](Attention& given) { given.qkv = given.qkv.slice(2); }, "Attention::qkv has");
  expect_refused([](Attention& given) { given.sequences = given.sequences.slice(1); }, "Attention::sequences has");
  expect_refused([](Attention& given) { given.page_table = {}; }, "Attention::page_table has");
  expect_refused([](Attention& given) { given.cache = given.cache.slice(16); }, "Attention::cache has");
  expect_refused([](Attention& given) { given.output = given.output.slice(8); }, "Attention::output has");
  expect_refused([](Attention& given) { given.scratch = given.scratch.slice(8); }, "Attention::scratch has");
  expect_refused([](Attention& given) { given.rope_frequencies = given.rope_frequencies.slice(2); },
                 "Attention::rope_frequencies has");
}

}  // namespace
}  // namespace everkernel::test
