// Plain loops that run as if they had many more tiles: which types do, and that they cannot tell.
#include <algorithm>
#include <array>
#include <atomic>
#include <numeric>
#include <string>

#include "tests/jit/plain_loop.hpp"
#include "tests/jit/toolkits.hpp"
#include "tests/support/executors.hpp"

namespace everkernel::test {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

TEST(InPasses, APlainLoopAsksL2WhereThatIsLarge) {
  const detail::Nvrtc nvrtc = usual_nvrtc();
  EXPECT_THAT(ptx_in_passes(nvrtc, loop_type(kPlainLoop)), HasSubstr("prefetch.global.L2"));
  const std::string without = ptx_in_passes(nvrtc, loop_type(kPlainLoop), 86);
  EXPECT_THAT(without, HasSubstr("ld.global"));
  EXPECT_THAT(without, Not(HasSubstr("prefetch")));
}

TEST(InPasses, RunsNoTypeThatCouldTellOrWouldGainNothing) {
  const detail::Nvrtc nvrtc = usual_nvrtc();
  for (const char* more : {
           "on.counts[tile.index] = 1;",
           "on.counts[blockIdx.x] = 1;",
           "atomicAdd(&on.counts[0], 1);",
           "__syncthreads();",
           "on.counts[0] = __shfl_sync(~0U, end, 0);",
           "__shared__ volatile int word; word = 1;",
           "on.counts[tile.share(on.counts.size()).begin] = 1;",
           "on.counts[everkernel::Tile{tile.index, tile.count}.share(9).begin] = 1;",
       }) {
    EXPECT_EQ(ptx_in_passes(nvrtc, loop_type(std::string(kPlainLoop) + more)), "") << more;
  }
  EXPECT_EQ(ptx_in_passes(nvrtc, loop_type("for (int k = 0; k < on.from[0]; ++k) on.to[tile.share(k).end] = 1;")), "");
  EXPECT_EQ(ptx_in_passes(nvrtc, loop_type(R"(everkernel::for_each_item(
      tile, on.to.size(), [&](auto i) { return on.from[i]; }, [&](auto i, auto word) { on.to[i] = word; });)")),
            "");
  EXPECT_EQ(ptx_in_passes(nvrtc, loop_type(kPlainLoop, "struct Shared { int word; };")), "");

  std::vector definitions(3, loop_type(kPlainLoop));
  definitions[0].scope = Scope::grid;
  definitions[1].blocks_per_sm = 3;
  definitions[2].tiles = [](const LoopArguments&, int) { return 7; };
  for (const auto& definition : definitions) EXPECT_EQ(ptx_in_passes(nvrtc, definition), "");
}

TEST(InPasses, ATypeThatCompilesOnlyWithoutThemIsTakenWithout) {
  const auto definition = loop_type(std::string(kPlainLoop) + "const auto [index, count, iteration] = tile;");
  EXPECT_THROW(ptx_in_passes(usual_nvrtc(), definition), CompileError);
  Runtime runtime = compiling_runtime();
  runtime.add_type(definition);
  EXPECT_EQ(runtime.kernel_report().blocks_per_sm, 3);
}

EVERKERNEL_SUITE(Passes);

/// More than L2 holds, and no multiple of anything.
constexpr std::size_t kManyItems = 9'000'011;

/// The CPU executor compiles the type, and runs `cpu`.
Runtime runtime_for_passes(Device device) {
  return device == Device::gpu ? Runtime({.device = device}) : compiling_runtime();
}

TEST_P(Passes, CoverEachItemOnceAndHaveOneFirstAndOneLastTile) {
  // The instruction is no atomic to the JIT, so it can count the tiles.
  auto definition = loop_type(std::string(kPlainLoop) + R"(
    if (threadIdx.x != 0) return;
    if (begin == 0 && end > 0) ++on.counts[0];
    if (end == on.to.size() && begin < end) ++on.counts[1];
    asm volatile("red.relaxed.gpu.global.add.u32 [%0], 1;" ::"l"(&on.counts[2]));)");
  definition.cpu = [](const LoopArguments& on, Tile tile) {
    const auto [begin, end] = tile.share(on.to.size());
    for (std::size_t i = begin; i < end; ++i) on.to[i] += on.from[i];
    if (begin == 0 && end > 0) ++on.counts[0];
    if (end == on.to.size() && begin < end) ++on.counts[1];
    ++std::atomic_ref(on.counts[2]);
  };
  Runtime runtime = runtime_for_passes(GetParam());
  const auto type = runtime.add_type(definition);
  const std::size_t tiles = runtime.device().sms * (on_gpu() ? runtime.kernel_report().blocks_per_sm : 1);
  std::vector<std::uint32_t> words(kManyItems + 1);
  std::iota(words.begin(), words.end(), 1);
  const auto from = runtime.upload(words);
  const bool prefetches =
      on_gpu() && std::ranges::count(std::array{80, 90, 100, 103}, runtime.device().architecture) > 0;

  const std::size_t even = kManyItems / tiles * tiles;
  for (const std::size_t items : {std::size_t{1}, 1024 * tiles - 1, 1024 * tiles + 1, even, kManyItems}) {
    const auto to = runtime.allocate<std::uint32_t>(items + 1);
    const auto counts = runtime.allocate<std::uint32_t>(3);
    runtime.submit(type({from.slice(1, items), to.slice(0, items), counts}));
    std::vector<std::uint32_t> expected(words.begin() + 1, words.begin() + 1 + static_cast<std::ptrdiff_t>(items));
    expected.push_back(0);
    EXPECT_TRUE(runtime.download(to) == expected) << items;
    const std::vector<std::uint32_t> counted = runtime.download(counts);
    EXPECT_THAT(counted, ::testing::ElementsAre(1, 1, ::testing::Ge(tiles))) << items;
    EXPECT_EQ(counted[2] > tiles, prefetches && items >= even) << items;
  }
}

TEST_P(Passes, ServeThreadsThatShareOtherNumbersOrNone) {
  // The first warp has `to`, the second `counts`, and the rest nothing.
  auto definition = loop_type(R"(
    if (threadIdx.x >= 64) return;
    const auto& mine = threadIdx.x < 32 ? on.to : on.counts;
    const auto [begin, end] = tile.share(mine.size());
    for (auto i = begin + threadIdx.x % 32; i < end; i += 32) mine[i] += on.from[i];)");
  definition.cpu = [](const LoopArguments& on, Tile tile) {
    for (const auto& mine : {on.to, on.counts}) {
      const auto [begin, end] = tile.share(mine.size());
      for (std::size_t i = begin; i < end; ++i) mine[i] += on.from[i];
    }
  };
  ASSERT_NE(ptx_in_passes(usual_nvrtc(), definition), "");
  Runtime runtime = runtime_for_passes(GetParam());
  const auto type = runtime.add_type(definition);
  const auto from = runtime.upload(std::vector<std::uint32_t>(kManyItems, 1));
  const auto many = runtime.allocate<std::uint32_t>(kManyItems);
  const auto few = runtime.allocate<std::uint32_t>(5000);
  runtime.submit(type({from, many, few}));
  runtime.submit(type({from, few, many}));
  EXPECT_EQ(std::ranges::count(runtime.download(many), 2), kManyItems);
  EXPECT_THAT(runtime.download(few), ::testing::Each(2));
}

}  // namespace
}  // namespace everkernel::test
