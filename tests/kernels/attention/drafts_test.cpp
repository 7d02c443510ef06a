// The attention of rows that verify a draft, and of those that make one.
#include "tests/kernels/attention/attention_trial.hpp"
#include "tests/support/executors.hpp"

namespace everkernel::test {
namespace {

EVERKERNEL_SUITE(DraftAttention);

// The longest sequence passes the length from which a context is split.
TEST_P(DraftAttention, MatchingRowsHaveTheBitsOfSingleOnes) {
  for (const AttentionSetup& setup :
       {AttentionSetup{.shape = {8, 2, 128}, .rope = true, .norm = true, .handed = true},
        {.shape = {9, 1, 64, DataType::fp16, 32, KvType::fp8}, .window = 600, .rope = true, .sinks = true},
        {.shape = {16, 2, 320}, .rope = true}}) {
    AttentionTrial trial(make_runtime(), setup, 1200);
    const int split = setup.shape.head_dim == 128 ? 128 : 512;
    trial.fill({0, 0}, split - 3);
    trial.fill({0, 100}, 14);
    EXPECT_TRUE(trial.matches_single_rows(run_of({split - 3, 0}, 8)));
    trial.fill({split + 5, 0}, 300);
    EXPECT_TRUE(trial.matches_single_rows(
        joined({run_of({14, 100}, 3), {kUnusedRow}, run_of({split + 305, 0}, 2), {{0, 200}}}, 8)));
    trial.expect_guards_intact();
  }
}

// With 9 heads to a KV head, the rows of a sequence fall into several bands.
TEST_P(DraftAttention, RowsMaySeeBothWays) {
  for (const AttentionSetup& setup : {AttentionSetup{.shape = {8, 2, 128}, .rope = true, .norm = true, .handed = true},
                                      {.shape = {9, 1, 32}, .window = 40, .rope = true}}) {
    AttentionTrial trial(make_runtime(), setup, 600);
    EXPECT_TRUE(trial.step_both_ways(run_of({0, 0}, 8)));
    trial.fill({8, 0}, 290);
    trial.fill({0, 100}, 13);
    EXPECT_TRUE(trial.step_both_ways(joined({run_of({13, 100}, 4), {kUnusedRow}, run_of({298, 0}, 3)})));
    EXPECT_TRUE(trial.step_both_ways(joined({run_of({301, 0}, 21), run_of({17, 100}, 9)}, kMaxRows)));
    EXPECT_THAT([&] { trial.step_both_ways(run_of({0, 200}, kMaxRows + 1)); }, refuses<InvalidArgument>("both_ways"));
  }
}

}  // namespace
}  // namespace everkernel::test
