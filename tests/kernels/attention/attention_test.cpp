#include <cmath>
#include <cstdint>
#include <string>
#include <utility>

#include "tests/kernels/attention/attention_trial.hpp"
#include "tests/support/executors.hpp"

namespace everkernel::test {
namespace {

// Tests of one shape ask for the same kernel, so only the first waits for the compiler.
constexpr AttentionSetup kPlain{.shape = {8, 2, 64}, .rope = true};
constexpr AttentionSetup kNarrow{.shape = {1, 1, 16, DataType::fp16}, .rope = true};

EVERKERNEL_SUITE(AttentionTask);

TEST_P(AttentionTask, SequencesOfManyLengthsShareAStepWithUnusedRowsOnAnyNumberOfSms) {
  for (const int sms : {1, 7, 0}) {
    AttentionTrial trial(make_runtime(sms), kPlain, 2000);
    Rows rows(kMaxRows, kUnusedRow);
    rows[1] = {999, 0}, rows[2] = {0, 100}, rows[8] = {15, 110}, rows[9] = {16, 120}, rows[31] = {600, 200};
    for (const int row : {1, 8, 9, 31}) trial.fill({0, rows[row].first_page}, rows[row].position);
    EXPECT_TRUE(trial.step(rows));
    EXPECT_TRUE(trial.step({{1000, 0}}));
    EXPECT_TRUE(trial.step(joined({run_of({1, 100}, 75), {{1001, 0}}, run_of({16, 110}, 40)}, 130)));
    for (const int unused : {1, 8, 40}) EXPECT_TRUE(trial.step(Rows(unused, kUnusedRow)));
    trial.expect_guards_intact();
  }
}

TEST_P(AttentionTask, RowsOfOneSequenceSeeEachOtherInAnyOrder) {
  AttentionTrial trial(make_runtime(), kPlain, 100);
  trial.fill({0, 0}, 40);
  for (const int size : {kMaxRows, kMaxRows + 1}) {
    Rows rows(size, kUnusedRow);
    rows[0] = {41, 0}, rows[1] = {40, 0}, rows[2] = {0, 9}, rows[20] = {5, 0}, rows[size - 1] = {42, 0};
    EXPECT_TRUE(trial.step(rows));
    EXPECT_TRUE(trial.step({{43, 0}}));
  }
}

TEST_P(AttentionTask, EveryRowMayBeASequenceOfItsOwn) {
  for (const auto& [setup, sms] : {std::pair{kNarrow, 0}, std::pair{kPlain, 1}}) {
    AttentionTrial trial(make_runtime(sms), setup, 16 * AttentionTrial::kMostRows);
    for (int position = 0; const int count : {AttentionTrial::kMostRows, kMaxRows, 8}) {
      Rows rows;
      for (int entry = 0; entry < count; ++entry) rows.push_back({position, entry});
      EXPECT_TRUE(trial.step(rows));
      ++position;
    }
  }
}

// On one SM a tile has many batches of items. The contexts end on both sides of a leaf and of a stage.
TEST_P(AttentionTask, SeparateRowsOfManyLengthsMatchTheReferenceOnAnyNumberOfSms) {
  for (const int sms : {1, 7, 0}) {
    AttentionTrial trial(make_runtime(sms), kPlain, 3500);
    Rows rows;
    for (int sequence = 0; sequence < 37; ++sequence) {
      rows.push_back(sequence % 9 == 4 ? kUnusedRow
                                       : AttentionRow{sequence * 16 % 144 + sequence % 2 * 15, 20 * sequence});
      trial.fill({0, rows.back().first_page}, rows.back().position);
    }
    EXPECT_TRUE(trial.step_separately(rows));
    EXPECT_TRUE(trial.step_separately(Rows(9, kUnusedRow)));
    for (AttentionRow& row : rows) row.position += row.position >= 0 ? 1 : 0;
    EXPECT_TRUE(trial.step(rows));
    trial.expect_guards_intact();
  }
}

// Hopper has a prefill of its own for these heads, in steps of 128 tokens. Bands have one or two teams' columns.
void check_long_prompts(const Runtime& runtime, const AttentionSetup& setup) {
  AttentionTrial trial(runtime, setup, 1500);
  trial.fill({0, 0}, 700);
  EXPECT_TRUE(
      trial.step(joined({run_of({700, 0}, 75), {{0, 100}}, run_of({0, 200}, 9), {kUnusedRow}, run_of({0, 300}, 140)})));
  EXPECT_TRUE(trial.repeats()) << setup;
  trial.expect_guards_intact();
}

TEST_P(AttentionTask, LongPromptsWithHeadsOf64MatchTheReference) {
  for (const int sms : {1, 0}) check_long_prompts(make_runtime(sms), kPlain);
}

TEST_P(AttentionTask, LongPromptsWithHeadsOf128AndAWindowMatchTheReference) {
  for (const int sms : {1, 0}) {
    check_long_prompts(make_runtime(sms), {.shape = {7, 1, 128}, .window = 500, .rope = true, .tiled = true});
  }
}

// Codes have their scales in the same stage. That leaves Hopper's ring an odd number of stages, which are not adjacent.
TEST_P(AttentionTask, LongPromptsMatchTheReferenceInAKernelWithLargerStages) {
  const Runtime runtime = make_runtime(2);
  const AttentionTrial coded(runtime, {.shape = {2, 1, 128, DataType::bf16, 16, KvType::int8}}, 0);
  AttentionTrial trial(runtime, {.shape = {4, 1, 128}}, 1500);
  trial.fill({0, 0}, 1008);
  EXPECT_TRUE(trial.step(joined({run_of({1008, 0}, 96), run_of({0, 100}, 21)})));
  trial.expect_guards_intact();
}

// The contexts shrink, so the cache also holds the stale tokens of a longer one.
TEST_P(AttentionTask, LongContextsMatchTheReferenceAndRepeatBitForBit) {
  for (const auto& [setup, sms] : {std::pair{kPlain, 0}, std::pair{kNarrow, 0}, std::pair{kNarrow, 7}}) {
    AttentionTrial trial(make_runtime(sms), setup, 4700);
    trial.fill({0, 0}, 4500);
    for (const Rows& rows : {joined({run_of({4500, 0}, 6)}, 33), run_of({4497, 0}, 9), run_of({4097, 0}, 1),
                             run_of({4096, 0}, 1), run_of({1020, 0}, 5), run_of({500, 0}, 32)}) {
      EXPECT_TRUE(trial.step(rows));
      EXPECT_TRUE(trial.repeats()) << setup << " at position " << rows[0].position;
    }
    trial.expect_guards_intact();
  }
}

TEST_P(AttentionTask, ChunksOfAPromptAgreeWithOneTokenAtATime) {
  for (const int window : {0, 70}) {
    AttentionTrial trial(make_runtime(), {.shape = kNarrow.shape, .window = window, .rope = true}, 700);
    for (int length = 0; const int rows : {AttentionTrial::kMostRows, 129, 33}) {
      trial.free_before_window({length, 0});
      EXPECT_TRUE(trial.step(run_of({length, 0}, rows)));
      EXPECT_TRUE(trial.agrees_row_by_row());
      length += rows;
    }
  }
}

// An angle that was rounded to a float would be off by several hundredths here.
TEST_P(AttentionTask, RopeStaysAccurateAMillionTokensIn) {
  constexpr int kFar = 1'000'000;
  AttentionTrial trial(make_runtime(), {.shape = kNarrow.shape, .window = 30, .rope = true}, 100, kFar / 15);
  trial.fill({kFar - 29, 0}, 29);
  EXPECT_TRUE(trial.step(run_of({kFar, 0}, 40)));
  EXPECT_TRUE(trial.step(run_of({kFar + 40, 0}, 3)));
  EXPECT_TRUE(trial.step({{kFar + 43, 0}}));
}

void check_large_scores(const Runtime& runtime, const AttentionShape& shape, float scale) {
  AttentionTrial trial(runtime, {.shape = shape, .scale = scale}, 1000);
  trial.fill({0, 0}, 900);
  EXPECT_TRUE(trial.step({{900, 0}}));
  EXPECT_TRUE(trial.step(run_of({901, 0}, 4)));
  EXPECT_TRUE(trial.step(run_of({905, 0}, 40)));
}

TEST_P(AttentionTask, ScoresTooLargeForAnExponentialTakeTheGivenScale) {
  for (const float scale : {8.0F, -8.0F}) check_large_scores(make_runtime(), kNarrow.shape, scale);
}

// Hopper's prefill keeps the peaks of its first step until a weight grows too large for its type.
TEST_P(AttentionTask, ScoresMayRiseFarAboveThoseOfTheFirstTokensInBf16) {
  for (const float scale : {8.0F, -8.0F, 1.0F}) check_large_scores(make_runtime(), kPlain.shape, scale);
}

TEST_P(AttentionTask, ScoresMayRiseFarAboveThoseOfTheFirstTokensInFp16) {
  for (const float scale : {-8.0F, 0.5F}) check_large_scores(make_runtime(), {4, 1, 128, DataType::fp16}, scale);
}

// An unused row's qkv is zero, which stands for values that have not come.
TEST_P(AttentionTask, AHandOffDoesNotWaitForUnusedRows) {
  for (const int sms : {3, 0}) {
    AttentionTrial trial(make_runtime(sms), {.shape = kPlain.shape, .rope = true, .handed = true}, 400);
    trial.fill({0, 0}, 300);
    EXPECT_TRUE(trial.step({{300, 0}}));
    EXPECT_TRUE(trial.step({kUnusedRow}));
    EXPECT_TRUE(trial.step(joined({run_of({301, 0}, 3), {kUnusedRow, {304, 0}, {0, 50}}}, 8)));
  }
}

TEST_P(AttentionTask, ACopiedPageCarriesItsTokens) {
  AttentionTrial trial(make_runtime(), kPlain, 32);
  EXPECT_TRUE(trial.step(run_of({0, 0}, 9)));
  trial.copy_page(0, 1);
  EXPECT_TRUE(trial.step({{9, 0}, {9, 1}, {10, 1}}));
}

TEST(AttentionKernel, CompilesForSm80WithEveryOptionAndNoSpills) {
  const Runtime runtime = compiling_runtime(80);
  const AttentionTrial trial(runtime,
                             {.shape = {8, 2, 128, DataType::bf16, 64, KvType::fp8},
                              .soft_cap = 30,
                              .norm = true,
                              .sinks = true,
                              .tree = true},
                             0);
  EXPECT_EQ(runtime.kernel_report().spill_bytes, 0) << runtime.kernel_report().log;
  EXPECT_EQ(runtime.kernel_report().stack_bytes, 0) << runtime.kernel_report().log;
}

TEST(AttentionTasks, AreOneForUpTo32RowsAndTwoForMore) {
  AttentionTrial trial(Runtime({.device = Device::cpu, .sms = 1}), {.shape = {6, 2, 24}}, 0);
  for (const int rows : {1, 2, kMaxRows}) EXPECT_EQ(attention(trial.description(rows)).size(), 1) << rows;
  EXPECT_EQ(attention(trial.description(kMaxRows + 1)).size(), 2);
}

TEST(AttentionTasks, OfLargeHeadsTakeNoTreeAndNoMoreScratchThanOthers) {
  AttentionTrial trial(Runtime({.device = Device::cpu, .sms = 1}), {.shape = {2, 1, 512}}, 0);
  Attention description = trial.description(4);
  description.tree_mask = description.qkv.as<const std::uint32_t>();
  EXPECT_THAT([&] { attention(description); }, refuses<InvalidArgument>("tree_mask is for heads of up to 256"));
  // Models that share a workspace count on it.
  EXPECT_LE(attention_scratch_bytes({64, 1, 512}, kMaxRows), attention_scratch_bytes({1, 1, 128}, kMaxRows));
}

TEST(AttentionRefusal, NamesTheFieldAtFault) {
  AttentionTrial trial(Runtime({.device = Device::cpu, .sms = 1}), {.shape = {6, 2, 24}, .rope = true}, 0);
  const auto expect_refused = [&](void (*spoil)(Attention&), const std::string& text) {
    Attention description = trial.description(AttentionTrial::kMostRows);
    spoil(description);
    EXPECT_THAT([&] { attention(description); }, refuses<InvalidArgument>(text));
  };
  expect_refused([](Attention& given) { given.rows = 0; }, "Attention::rows is 0");
  expect_refused([](Attention& given) { given.rows = 65537; }, "Attention::rows is 65537");
  expect_refused([](Attention& given) { given.shape.kv_heads = 0; }, "kv_heads is 0");
  expect_refused([](Attention& given) { given.shape.kv_heads = 4; }, "does not divide");
  expect_refused([](Attention& given) { given.shape.head_dim = 23; }, "must be even");
  expect_refused([](Attention& given) { given.shape.head_dim = 258; }, "head_dim is 258");
  expect_refused([](Attention& given) { given.shape.head_dim = 576; }, "head_dim is 576");
  expect_refused([](Attention& given) { given.shape = {66, 2, 512}; }, "AttentionShape::heads is 66");
  expect_refused([](Attention& given) { given.shape.type = DataType::fp32; }, "bf16 or fp16");
  expect_refused([](Attention& given) { given.shape.page_tokens = 0; }, "page_tokens is 0");
  expect_refused([](Attention& given) { given.shape.page_tokens = 24; }, "page_tokens is 24");
  expect_refused([](Attention& given) { given.shape.page_tokens = 256; }, "page_tokens is 256");
  expect_refused([](Attention& given) { given.shape.kv_type = KvType{9}; }, "kv_type");
  expect_refused([](Attention& given) { given.window = -1; }, "Attention::window is -1");
  expect_refused([](Attention& given) { given.soft_cap = -1; }, "Attention::soft_cap is -1");
  expect_refused([](Attention& given) { given.soft_cap = std::nanf(""); }, "Attention::soft_cap");
  expect_refused([](Attention& given) { given.norm_epsilon = -1; }, "Attention::norm_epsilon is -1");
  expect_refused([](Attention& given) { given.sinks = given.qkv.slice(0, 5); }, "Attention::sinks has");
  expect_refused([](Attention& given) { given.qk_norm = given.qkv.slice(0, 24); }, "Attention::qk_norm has");
  expect_refused([](Attention& given) { given.tree_mask = given.qkv.as<const std::uint32_t>(); },
                 "Attention::tree_mask is for at most 32 rows");
  expect_refused([](Attention& given) { given.rows = 33, given.qkv = given.qkv.slice(1); },
                 "Attention::qkv must be aligned");
  expect_refused([](Attention& given) { given.scale = std::nanf(""); }, "Attention::scale");
  expect_refused([](Attention& given) { given.qkv = given.qkv.slice(4); }, "Attention::qkv has");
  expect_refused([](Attention& given) { given.sequences = given.sequences.slice(1); }, "Attention::sequences has");
  expect_refused([](Attention& given) { given.page_table = {}; }, "Attention::page_table has");
  expect_refused([](Attention& given) { given.cache = given.cache.slice(0, 16); }, "Attention::cache has");
  expect_refused([](Attention& given) { given.output = given.output.slice(8); }, "Attention::output has");
  expect_refused([](Attention& given) { given.scratch = given.scratch.slice(8); }, "Attention::scratch has");
  expect_refused([](Attention& given) { given.rope_frequencies = given.rope_frequencies.slice(2); },
                 "Attention::rope_frequencies has");
}

}  // namespace
}  // namespace everkernel::test
