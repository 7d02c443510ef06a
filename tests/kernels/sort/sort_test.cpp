#include <everkernel/sort.hpp>

#include <limits>

#include "tests/support/executors.hpp"

namespace everkernel::test {
namespace {

using ::testing::ElementsAre;
using Words = std::vector<std::uint32_t>;

EVERKERNEL_SUITE(Sort);

void run(Runtime& runtime, const Task& task) {
  runtime.prepare(task);
  runtime.submit(task).wait();
}

Words argsorted(Runtime runtime, const std::vector<float>& numbers, const SortOptions& options) {
  const auto keys = runtime.upload(numbers);
  const auto indices = runtime.allocate<std::uint32_t>(keys.size());
  const auto scratch = runtime.allocate<std::byte>(sort_scratch_bytes<float, std::uint32_t>(keys.size()));
  run(runtime, argsort(keys, keys, indices, scratch, options));
  return runtime.download(indices);
}

TEST_P(Sort, KeepsEqualKeysInOrderInBothDirections) {
  const Runtime runtime = make_runtime();
  EXPECT_THAT(argsorted(runtime, {2, 1, 2, 1}, {}), ElementsAre(1, 3, 0, 2));
  EXPECT_THAT(argsorted(runtime, {2, 1, 2, 1}, {.descending = true}), ElementsAre(0, 2, 1, 3));
}

TEST_P(Sort, ZerosAreEqualAndNansLieAtTheEndOfTheirSign) {
  constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  EXPECT_THAT(argsorted(make_runtime(), {kNan, 0.0F, kInfinity, -0.0F, -kInfinity, -kNan, 0.0F}, {}),
              ElementsAre(5, 4, 1, 3, 6, 2, 0));
}

TEST_P(Sort, ABitRangeAppliesToTheMappedKey) {
  // The sign and exponent put the negative numbers first, and leave numbers of one binade as they were.
  EXPECT_THAT(argsorted(make_runtime(), {3, -1, 2, -7, 1, -4}, {.begin_bit = 23}), ElementsAre(3, 5, 1, 4, 0, 2));
}

TEST_P(Sort, TakesItsCountFromAnEarlierTask) {
  Runtime runtime = make_runtime();
  const auto counts = runtime.upload(Words{9, 3, 7});
  const auto keys = runtime.upload(Words{5, 4, 3, 2, 1});
  const auto scratch = runtime.allocate<std::byte>(sort_scratch_bytes<std::uint32_t>(keys.size()));
  Graph graph;
  graph.add(sort_keys(counts, scratch));
  graph.add(sort_keys(keys, scratch, {.count = counts.slice(0, 1)}));
  runtime.submit(runtime.compile(graph)).wait();
  EXPECT_THAT(runtime.download(keys), ElementsAre(3, 4, 5, 2, 1));
}

TEST_P(Sort, ReportsBadSegmentOffsetsAndChangesNothing) {
  Runtime runtime = make_runtime();
  const auto keys = runtime.upload(Words{4, 3, 2, 1});
  const auto bad = runtime.allocate<std::uint32_t>(1);
  const auto scratch = runtime.allocate<std::byte>(sort_scratch_bytes<std::uint32_t>(keys.size()));
  const auto is_reported = [&](const std::vector<std::int64_t>& positions) {
    const auto offsets = runtime.upload(positions);
    run(runtime, sort_keys(keys, scratch, {.segment_offsets = offsets, .bad_offsets = bad}));
    return runtime.download(bad)[0] == 1;
  };
  EXPECT_TRUE(is_reported({0, 3, 2, 4}));
  EXPECT_TRUE(is_reported({0, 2, 5}));
  EXPECT_TRUE(is_reported({-1, 4}));
  EXPECT_THAT(runtime.download(keys), ElementsAre(4, 3, 2, 1));
  EXPECT_FALSE(is_reported({0, 2, 4}));
  EXPECT_THAT(runtime.download(keys), ElementsAre(3, 4, 1, 2));
}

TEST(SortArguments, ImpossibleOnesAreRefusedByName) {
  Words memory(300);
  const Span<std::uint32_t> all(memory.data(), memory.size());
  const auto keys = all.slice(0, 100);
  const auto values = all.slice(100, 100);
  std::vector<std::byte> bytes(sort_scratch_bytes<std::uint32_t, std::uint32_t>(100));
  const Span<std::byte> scratch(bytes.data(), bytes.size());
  const auto refused = refuses<InvalidArgument>;

  EXPECT_NO_THROW(sort_pairs(keys, values, scratch));
  EXPECT_THAT([&] { sort_pairs(keys, values, scratch.slice(1)); }, refused("sort_scratch_bytes"));
  EXPECT_THAT([&] { sort_pairs(keys, values.slice(1), scratch); }, refused("100 keys but 99 values"));
  EXPECT_THAT([&] { sort_keys(keys, values.slice(1), scratch); }, refused("100 keys but 99 sorted keys"));
  EXPECT_THAT([&] { sort_keys(keys, all.slice(1, 100), scratch); }, refused("sorted keys and keys overlap"));
  EXPECT_THAT([&] { sort_pairs(keys, keys, scratch); }, refused("sorted keys and sorted values overlap"));
  EXPECT_THAT([&] { sort_keys(keys, scratch, {.count = keys}); }, refused("sorted keys and count overlap"));
  EXPECT_THAT([&] { sort_keys(keys, scratch, {.count = values.slice(0, 0)}); }, refused("count has 0 bytes"));
  EXPECT_THAT([&] { sort_keys(keys, scratch, {.end_bit = 33}); }, refused("end_bit is 33"));
  EXPECT_THAT([&] { sort_keys(keys, scratch, {.begin_bit = 9, .end_bit = 8}); }, refused("begin_bit is 9"));
  EXPECT_THAT([&] { sort_keys(all.as<char>().slice(1, 8).as<float>(), scratch); }, refused("aligned to 4"));

  const Span<std::uint8_t> many(all.as<std::uint8_t>().data(), (std::size_t{1} << 31) + 1);
  const Span<std::int32_t> indices(all.as<std::int32_t>().data(), many.size());
  EXPECT_THAT([&] { argsort(many, many, indices, scratch); }, refused("do not fit the indices"));
}

TEST(SortScratch, IsOneCopyOfTheDataAndASmallTable) {
  for (const std::size_t count : {std::size_t{0}, std::size_t{1} << 20, std::size_t{1} << 33}) {
    const std::size_t bytes = sort_scratch_bytes<double, std::uint32_t>(count);
    EXPECT_GT(bytes, 12 * count);
    EXPECT_LT(bytes, 12 * count + (count == 0 ? 32 << 10 : 6 << 20));
  }
}

TEST(SortKernel, CompilesWithoutSpills) {
  Runtime runtime = compiling_runtime();
  const auto keys = runtime.allocate<float>(1);
  const auto values = runtime.allocate<std::uint32_t>(1);
  const auto scratch = runtime.allocate<std::byte>(sort_scratch_bytes<float, std::uint32_t>(1));
  runtime.prepare(sort_pairs(keys, values, scratch));
  EXPECT_GT(runtime.kernel_report().registers, 0);
  EXPECT_EQ(runtime.kernel_report().spill_bytes, 0) << runtime.kernel_report().log;
}

}  // namespace
}  // namespace everkernel::test
