// Variants that have every pair of options between them.
#include <algorithm>
#include <array>
#include <set>
#include <utility>
#include <vector>

#include "kernels/attention/arguments.hpp"
#include "tests/kernels/attention/attention_trial.hpp"
#include "tests/support/executors.hpp"

namespace everkernel::test {
namespace {

constexpr DataType kBf16 = DataType::bf16, kFp16 = DataType::fp16;

constexpr std::array<AttentionSetup, 19> kSetups{{
    {.shape = {130, 1, 10, kFp16, 128, KvType::fp8}, .window = 5, .soft_cap = 3, .tree = true, .tiled = true},
    {.shape = {68, 2, 16, kBf16, 16, KvType::fp8}, .soft_cap = 3, .rope = true, .norm = true, .tree = true},
    {.shape = {3, 3, 24, kBf16, 16, KvType::fp8}, .norm = true, .tree = true, .tiled = true},
    {.shape = {3, 3, 32, kFp16, 32, KvType::int8}, .window = 40},
    {.shape = {4, 2, 48, kBf16, 128, KvType::fp16}, .rope = true, .sinks = true, .tree = true},
    {.shape = {8, 2, 64, kBf16, 16, KvType::same}, .window = 300, .norm = true, .tiled = true},
    {.shape = {8, 2, 80, kBf16, 48, KvType::same}, .soft_cap = 3, .rope = true, .tree = true, .tiled = true},
    {.shape = {9, 1, 96, kFp16, 64, KvType::bf16}, .soft_cap = 50},
    {.shape = {3, 3, 112, kBf16, 128, KvType::int8}, .window = 100, .norm = true, .sinks = true, .tree = true},
    {.shape = {6, 2, 120, kFp16, 32, KvType::same}, .window = 200, .soft_cap = 3, .rope = true, .sinks = true},
    {.shape = {3, 3, 128, kFp16, 16, KvType::fp8}, .window = 700, .rope = true, .tree = true},
    {.shape = {5, 1, 144, kFp16, 80, KvType::fp8}, .rope = true, .norm = true, .sinks = true, .tiled = true},
    {.shape = {7, 1, 160, kFp16, 16, KvType::int8},
     .window = 16,
     .soft_cap = 50,
     .norm = true,
     .tree = true,
     .tiled = true},
    {.shape = {12, 1, 176, kFp16, 16, KvType::fp8}, .window = 5, .rope = true, .tree = true},
    {.shape = {2, 2, 192, kBf16, 96, KvType::same},
     .window = 40,
     .soft_cap = 50,
     .rope = true,
     .norm = true,
     .tree = true,
     .tiled = true},
    {.shape = {2, 2, 208, kFp16, 112, KvType::bf16}, .window = 300, .norm = true, .sinks = true, .tree = true},
    {.shape = {17, 1, 224, kBf16, 32, KvType::int8}, .soft_cap = 50, .rope = true, .norm = true},
    {.shape = {9, 1, 240, kFp16, 16, KvType::bf16}, .soft_cap = 3, .norm = true, .sinks = true, .tiled = true},
    {.shape = {9, 1, 256, kFp16, 128, KvType::same}, .rope = true, .sinks = true},
}};

TEST(AttentionSetups, CoverEveryPairOfOptions) {
  constexpr std::array<std::size_t, 12> kChoices{3, 3, 3, 4, 2, 2, 2, 2, 2, 2, 2, 2};
  const auto choices = [](const AttentionSetup& setup) {
    const auto band = [](int value, int low, int high) { return (value > low ? 1 : 0) + (value > high ? 1 : 0); };
    const AttentionShape& shape = setup.shape;
    const int kv_type = static_cast<int>(shape.kv_type);
    return std::array<int, 12>{band(shape.head_dim, 64, 128),
                               band(shape.heads / shape.kv_heads, 1, 8),
                               band(shape.page_tokens, 16, 112),
                               shape.kv_type == KvType::fp16 ? static_cast<int>(KvType::bf16) : kv_type,
                               shape.type == kBf16,
                               setup.window > 0,
                               setup.soft_cap > 0,
                               setup.rope,
                               setup.norm,
                               setup.sinks,
                               setup.tree,
                               setup.tiled};
  };
  for (std::size_t first = 0; first < kChoices.size(); ++first) {
    for (std::size_t second = 0; second < first; ++second) {
      std::set<std::pair<int, int>> pairs;
      for (const AttentionSetup& setup : kSetups) pairs.emplace(choices(setup)[first], choices(setup)[second]);
      EXPECT_EQ(pairs.size(), kChoices[first] * kChoices[second]) << "options " << first << " and " << second;
    }
  }
}

/// These have tasks of their own, which take no tree.
constexpr std::array<AttentionSetup, 3> kSlicedSetups{{
    {.shape = {34, 1, 320, kFp16, 32, KvType::int8}, .window = 21, .soft_cap = 3, .sinks = true, .tiled = true},
    {.shape = {3, 1, 448, kBf16, 48, KvType::fp16}, .window = 150, .rope = true, .norm = true, .sinks = true},
    {.shape = {16, 2, 512, kBf16, 16, KvType::same}, .rope = true, .tiled = true},
}};

/// The longest context that is not split among SMs, or for sliced heads that has one leaf in a split.
int most_whole_tokens(const AttentionShape& shape) {
  if (shape.head_dim > detail::kLargestWholeHead) return detail::kLeafTokens * detail::kMaxSplits;
  const KvType type = shape.kv_type == KvType::same ? KvType::bf16 : shape.kv_type;
  return detail::kLeafTokens *
         detail::most_whole_leaves({shape.heads, shape.kv_heads, shape.head_dim, shape.page_tokens, type});
}

// Where the trial's sequences start in the page table. The first is the long one.
constexpr int kLong = 0, kSecond = 900, kThird = 920, kFourth = 940, kFifth = 960, kSixth = 980;

/// Returns the length that the long sequence has afterwards.
int check_single_rows(AttentionTrial& trial, const AttentionSetup& setup) {
  std::set<int> positions;
  for (const int boundary : {1, 16, setup.shape.page_tokens, setup.window, setup.window + setup.shape.page_tokens,
                             most_whole_tokens(setup.shape)}) {
    positions.insert({std::max(0, boundary - 1), boundary, boundary + 1});
  }
  int length = 0;
  for (const int position : positions) {
    trial.fill({length, kLong}, position - length);
    trial.free_before_window({position, kLong});
    EXPECT_TRUE(trial.step({{position, kLong}}));
    length = position + 1;
  }
  EXPECT_TRUE(trial.repeats()) << setup;
  return length;
}

const AttentionSetup& setup_with(int head_dim) {
  const auto size = [](const AttentionSetup& setup) { return setup.shape.head_dim; };
  return head_dim > detail::kLargestWholeHead ? *std::ranges::find(kSlicedSetups, head_dim, size)
                                              : *std::ranges::find(kSetups, head_dim, size);
}

void check_options(const Runtime& runtime, int head_dim) {
  const AttentionSetup& setup = setup_with(head_dim);
  AttentionTrial trial(runtime, setup, 1400);
  int length = check_single_rows(trial, setup);
  const auto next = [&](int rows) {
    trial.free_before_window({length, kLong});
    return run_of({std::exchange(length, length + rows), kLong}, rows);
  };

  EXPECT_TRUE(trial.step(joined({next(5)}, 8)));
  EXPECT_TRUE(trial.step(run_of({0, kSecond}, 32)));
  EXPECT_TRUE(trial.step(joined({{kUnusedRow}, run_of({32, kSecond}, 3), next(2), {kUnusedRow, {0, kThird}}}, 32)));
  EXPECT_TRUE(trial.repeats()) << setup;

  const Rows prompts =
      joined({{{1, kThird}}, run_of({35, kSecond}, 10), {kUnusedRow}, run_of({0, kFourth}, 70), next(2)}, 90);
  EXPECT_TRUE(trial.step(prompts));
  EXPECT_TRUE(trial.repeats()) << setup;
  EXPECT_TRUE(trial.agrees_row_by_row());

  // The second step sees what the first has appended.
  for (const int more : {0, 1}) {
    const Rows apart =
        joined({{{2 + more, kThird}, kUnusedRow}, next(1), {{70 + more, kFourth}, {more, kSixth}}}, 12 + 28 * more);
    EXPECT_TRUE(trial.step_separately(apart));
    EXPECT_TRUE(trial.repeats()) << setup;
  }

  trial.expect_guards_intact();
  if (!setup.tree) return;

  // Two trees. The second has more rows than a leaf, and two roots.
  const Rows trees = joined({next(6), {kUnusedRow}, run_of({45, kSecond}, 19), {{0, kFifth}}});
  EXPECT_TRUE(trial.step(
      trees, {-1, 0, 0, 1, 2, 4, -1, -1, 7, 7, 8, -1, 9, 12, 11, 13, 15, 16, 10, 17, 19, 14, 20, 22, 7, 23, -1}));
}

EVERKERNEL_SUITE(AttentionOptions);

// Each setup has a kernel of its own, and so a test of its own: they can run side by side.
TEST_P(AttentionOptions, HeadsOf10MatchTheReferenceAroundEveryBoundary) { check_options(make_runtime(), 10); }
TEST_P(AttentionOptions, HeadsOf16MatchTheReferenceAroundEveryBoundary) { check_options(make_runtime(), 16); }
TEST_P(AttentionOptions, HeadsOf24MatchTheReferenceAroundEveryBoundary) { check_options(make_runtime(), 24); }
TEST_P(AttentionOptions, HeadsOf32MatchTheReferenceAroundEveryBoundary) { check_options(make_runtime(), 32); }
TEST_P(AttentionOptions, HeadsOf48MatchTheReferenceAroundEveryBoundary) { check_options(make_runtime(), 48); }
TEST_P(AttentionOptions, HeadsOf64MatchTheReferenceAroundEveryBoundary) { check_options(make_runtime(), 64); }
TEST_P(AttentionOptions, HeadsOf80MatchTheReferenceAroundEveryBoundary) { check_options(make_runtime(), 80); }
TEST_P(AttentionOptions, HeadsOf96MatchTheReferenceAroundEveryBoundary) { check_options(make_runtime(), 96); }
TEST_P(AttentionOptions, HeadsOf112MatchTheReferenceAroundEveryBoundary) { check_options(make_runtime(), 112); }
TEST_P(AttentionOptions, HeadsOf120MatchTheReferenceAroundEveryBoundary) { check_options(make_runtime(), 120); }
TEST_P(AttentionOptions, HeadsOf128MatchTheReferenceAroundEveryBoundary) { check_options(make_runtime(), 128); }
TEST_P(AttentionOptions, HeadsOf144MatchTheReferenceAroundEveryBoundary) { check_options(make_runtime(), 144); }
TEST_P(AttentionOptions, HeadsOf160MatchTheReferenceAroundEveryBoundary) { check_options(make_runtime(), 160); }
TEST_P(AttentionOptions, HeadsOf176MatchTheReferenceAroundEveryBoundary) { check_options(make_runtime(), 176); }
TEST_P(AttentionOptions, HeadsOf192MatchTheReferenceAroundEveryBoundary) { check_options(make_runtime(), 192); }
TEST_P(AttentionOptions, HeadsOf208MatchTheReferenceAroundEveryBoundary) { check_options(make_runtime(), 208); }
TEST_P(AttentionOptions, HeadsOf224MatchTheReferenceAroundEveryBoundary) { check_options(make_runtime(), 224); }
TEST_P(AttentionOptions, HeadsOf240MatchTheReferenceAroundEveryBoundary) { check_options(make_runtime(), 240); }
TEST_P(AttentionOptions, HeadsOf256MatchTheReferenceAroundEveryBoundary) { check_options(make_runtime(), 256); }
TEST_P(AttentionOptions, HeadsOf320MatchTheReferenceAroundEveryBoundary) { check_options(make_runtime(), 320); }
TEST_P(AttentionOptions, HeadsOf448MatchTheReferenceAroundEveryBoundary) { check_options(make_runtime(), 448); }
TEST_P(AttentionOptions, HeadsOf512MatchTheReferenceAroundEveryBoundary) { check_options(make_runtime(), 512); }

}  // namespace
}  // namespace everkernel::test
