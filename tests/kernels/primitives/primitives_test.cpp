#include <everkernel/sort.hpp>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>
#include <random>

#include "tests/kernels/primitives/support.hpp"

namespace everkernel::test {
namespace {

using ::testing::ElementsAre;
using ::testing::StartsWith;
using Words = std::vector<std::uint32_t>;

EVERKERNEL_SUITE(Primitives);

TEST_P(Primitives, PassTheirCountsOnInAGraphAndShareOneScratch) {
  Runtime runtime = make_runtime();
  const auto scratch = runtime.allocate<std::byte>(kPrimitiveScratchBytes);
  const auto items = runtime.upload(Words{3, 9, 1, 3, 7, 1, 3, 8});
  const auto small = runtime.allocate<std::uint32_t>(8);
  const auto values = runtime.allocate<std::uint32_t>(8);
  const auto lengths = runtime.allocate<std::uint32_t>(8);
  const auto found = runtime.allocate<std::uint32_t>(1);
  const auto runs = runtime.allocate<std::uint64_t>(1);
  Graph graph;
  graph.add(select(items, small, found, scratch, {.keep = {functors::Below{8}, code_of("Below")}}));
  graph.add(sort_keys(small, scratch, {.count = found}));
  graph.add(run_lengths(small, values, lengths, runs, scratch, {.count = found}));
  graph.add(everkernel::inclusive_scan(lengths, lengths, scratch, {.count = runs}));
  runtime.submit(runtime.compile(graph));
  EXPECT_THAT(runtime.download(values), ElementsAre(1, 3, 7, 0, 0, 0, 0, 0));
  EXPECT_THAT(runtime.download(lengths), ElementsAre(2, 5, 6, 0, 0, 0, 0, 0));
}

// Each iteration halves the list, from several rounds of the exchange down to one tile and to nothing. So the scratch
// holds the rounds of earlier tasks, which have the same numbers.
TEST_P(Primitives, ShareOneScratchInALoopWhoseCountShrinks) {
  Runtime runtime({.device = GetParam(), .sms = 2});
  constexpr std::uint32_t kItems = 90'001;
  constexpr std::uint32_t kIterations = 20;
  Words list(kItems);
  std::ranges::generate(list, std::mt19937(1));
  Words flags(kItems);
  for (std::size_t i = 1; i < kItems; i += 2) flags[i] = 1;

  const auto scratch = runtime.allocate<std::byte>(kPrimitiveScratchBytes);
  const auto items = runtime.upload(list);
  const auto every_other = runtime.upload(flags);
  const auto sums = runtime.allocate<std::uint32_t>(kItems);
  const auto count = runtime.upload(Words{kItems});
  const auto found = runtime.allocate<std::uint32_t>(1);
  const auto totals = runtime.allocate<std::uint32_t>(2);  // Of this iteration, and of all.
  const auto total = runtime.allocate<std::uint32_t>(1);
  Graph graph;
  graph.repeat({.runs = kIterations}, [&] {
    graph.add(everkernel::inclusive_scan(items, sums, scratch, {.count = count}));
    graph.add(select(sums, items, found, scratch, {.count = count, .flags = every_other}));
    graph.add(everkernel::reduce(items, totals.slice(0, 1), scratch, {.count = found}));
    graph.add(everkernel::reduce(totals, total, scratch));
    graph.add(copy(total, totals.slice(1)));
    graph.add(copy(found, count));
  });
  runtime.submit(runtime.compile(graph));

  std::uint32_t wanted = 0;
  for (std::size_t size = kItems; size > 0; size /= 2) {
    Words running(size);
    std::inclusive_scan(list.begin(), list.begin() + size, running.begin());
    for (std::size_t i = 0; i < size / 2; ++i) list[i] = running[2 * i + 1];
    wanted = std::accumulate(list.begin(), list.begin() + size / 2, wanted);
  }
  EXPECT_THAT(runtime.download(count), ElementsAre(0));
  EXPECT_THAT(runtime.download(total), ElementsAre(wanted));
  EXPECT_TRUE(runtime.download(items) == list);
}

// A thread has an odd number of groups of 4 words, up to 9, and a round has one tile for each block.
TEST_P(Primitives, AreRightAtTheEdgesOfTilesAndRounds) {
  Runtime runtime({.device = GetParam(), .sms = 2});
  constexpr std::uint32_t kRow = 4 * kBlockThreads;
  Words list(36 * kRow + 1);
  // Runs of three, some of which end at an edge and some of which cross it.
  for (std::size_t i = 0; i < list.size(); ++i) list[i] = (i + i / (9 * kRow)) / 3;
  const auto scratch = runtime.allocate<std::byte>(kPrimitiveScratchBytes);
  const auto items = runtime.upload(list);
  const auto sums = runtime.allocate<std::uint32_t>(list.size());
  const auto lengths = runtime.allocate<std::uint32_t>(list.size());
  const auto results = runtime.allocate<std::uint32_t>(2);
  const auto count = runtime.allocate<std::uint32_t>(1);
  Graph graph;
  graph.add(everkernel::exclusive_scan(items, sums, scratch, {.count = count, .total = results.slice(0, 1)}));
  graph.add(run_lengths(items, {}, lengths, results.slice(1), scratch, {.count = count}));
  const Program program = runtime.compile(graph);

  for (const std::uint32_t rows : {1, 9, 10, 14, 18, 27, 36}) {
    for (const std::uint32_t size : {rows * kRow - 1, rows * kRow, rows * kRow + 1}) {
      runtime.upload(count, Words{size});
      runtime.submit(program);
      Words before(size);
      std::exclusive_scan(list.begin(), list.begin() + size, before.begin(), 0U);
      Words runs(list[size - 1] + 1);
      for (std::size_t i = 0; i < size; ++i) ++runs[list[i]];
      EXPECT_THAT(runtime.download(results), ElementsAre(before.back() + list[size - 1], runs.size())) << size;
      EXPECT_TRUE(runtime.download(sums.slice(0, size)) == before) << size;
      EXPECT_TRUE(runtime.download(lengths.slice(0, runs.size())) == runs) << size;
    }
  }
}

TEST_P(Primitives, FloatSumsAreCloseAndRepeatAtAnyAddress) {
  Runtime runtime = make_runtime();
  std::vector<float> numbers(100'003);
  std::mt19937 random(1);
  std::ranges::generate(numbers, [&] { return std::uniform_real_distribution<float>(0, 1)(random); });
  const auto scratch = runtime.allocate<std::byte>(kPrimitiveScratchBytes);
  const auto memory = runtime.allocate<float>(numbers.size() + 1);
  const auto sums = runtime.allocate<float>(numbers.size() + 1);
  const auto sums_from = [&](std::size_t first) {
    const auto items = memory.slice(first, numbers.size());
    runtime.upload(items, numbers);
    run_task(runtime, everkernel::inclusive_scan(items, sums.slice(0, items.size()), scratch));
    run_task(runtime, everkernel::reduce(items, sums.slice(items.size()), scratch));
    return runtime.download(sums);
  };
  const std::vector<float> first = sums_from(0);
  EXPECT_TRUE(sums_from(0) == first);
  EXPECT_TRUE(sums_from(1) == first);

  double exact = 0;
  for (std::size_t i = 0; i < first.size(); ++i) {
    exact += i < numbers.size() ? numbers[i] : 0;
    ASSERT_NEAR(first[i], exact, 1e-5 * exact) << i;
  }
}

TEST_P(Primitives, TopKOrdersNansAndZerosAsTheSortDoes) {
  Runtime runtime = make_runtime();
  const float nan = std::numeric_limits<float>::quiet_NaN();
  const auto keys = runtime.upload(std::vector{-nan, -0.0F, 1.0F, 0.0F, nan, -1.0F});
  const auto positions = runtime.allocate<int>(3);
  const auto picked = runtime.allocate<float>(3);
  const auto scratch = runtime.allocate<std::byte>(kPrimitiveScratchBytes);
  run_task(runtime, top_k(keys, picked, scratch, {.positions = positions}));
  EXPECT_THAT(runtime.download(positions), ElementsAre(1, 2, 4));
  run_task(runtime, top_k(keys, picked, scratch, {.smallest = true, .positions = positions}));
  EXPECT_THAT(runtime.download(positions), ElementsAre(0, 1, 5));
}

TEST_P(Primitives, AFunctorsMembersChangeWithoutANewTypeAndItsCodeWithOne) {
  Runtime runtime = make_runtime();
  const auto items = runtime.upload(Words{1, 2, 3, 4, 5});
  const auto found = runtime.allocate<int>(1);
  const auto scratch = runtime.allocate<std::byte>(kPrimitiveScratchBytes);
  const auto below = [&](std::uint32_t limit) {
    return select(items, {}, found, scratch, {.keep = {functors::Below{limit}, code_of("Below")}});
  };
  runtime.prepare(below(0));
  runtime.submit(below(3));
  EXPECT_THAT(runtime.download(found), ElementsAre(2));

  const Predicate<std::uint32_t> odd([](std::uint32_t x) { return x % 2 == 1; },
                                     {.name = "functors::Below", .source = R"(namespace functors {
    struct Below { __device__ bool operator()(unsigned x) const { return x % 2 == 1; } }; })"});
  run_task(runtime, select(items, {}, found, scratch, {.keep = odd}));
  EXPECT_THAT(runtime.download(found), ElementsAre(3));
}

TEST(PrimitiveArguments, MistakesAreNamed) {
  Runtime runtime({.device = Device::cpu, .sms = 1});
  const auto a = runtime.allocate<int>(8);
  const auto b = runtime.allocate<int>(8);
  const auto one = runtime.allocate<int>(1);
  const auto floats = runtime.allocate<float>(8);
  const auto triples = runtime.allocate<functors::Triple>(8);
  const auto scratch = runtime.allocate<std::byte>(kPrimitiveScratchBytes);
  const auto refused = refuses<InvalidArgument>;
  const auto keep = [](const DeviceCode& code) { return Predicate<int>([](int) { return true; }, code); };

  EXPECT_THAT([&] { copy(a, one); }, refused("copy: `copies` has 1 elements, but must have 8"));
  EXPECT_THAT([&] { copy(a.slice(1), a.slice(0, 7)); }, refused("copy: `copies` and `items` must not overlap"));
  EXPECT_THAT([&] { fill(a, 0, {.count = floats}); }, refused("`count` must hold integers of 4 or 8 bytes"));
  EXPECT_THAT([&] { fill(a.as<std::array<int, 9>>(), {}); }, refused("at most 32 bytes, not 36"));
  EXPECT_THAT([&] { fill(a.as<char>().slice(1, 8).as<int>(), 0); }, refused("`items` must be aligned to 4"));
  EXPECT_THAT([&] { everkernel::reduce(a, one, scratch.slice(1)); }, refused("reduce: `scratch` has"));
  EXPECT_THAT([&] { everkernel::reduce(floats, one, scratch); }, refused("need floating-point sums"));
  EXPECT_THAT([&] { everkernel::reduce(a, one.as<Bf16>().slice(1), scratch); }, refused("unless `op` is your own"));
  EXPECT_THAT([&] { everkernel::reduce(triples, one, scratch); }, refused("`result` must have the type of `items`"));
  EXPECT_THAT([&] { everkernel::inclusive_scan(a, b, scratch, {.total = floats}); },
              refused("must have the type of `sums`"));
  EXPECT_THAT([&] { everkernel::exclusive_scan(a.as<char>().slice(0, 8), a, scratch); }, refused("must not overlap"));
  EXPECT_THAT([&] { select(a, a, one, scratch); }, refused("`picked` and `items` must not overlap"));
  EXPECT_THAT([&] { select(a, b, one, scratch, {.count = one}); }, refused("`found` and `count` must not overlap"));
  EXPECT_THAT([&] { select(a, b, {}, scratch); }, refused("`found` must hold integers"));
  EXPECT_THAT([&] { select(a, b, one, scratch, {.flags = floats.slice(1)}); }, refused("`flags` has 7 elements"));
  EXPECT_THAT([&] { select(a, b, one, scratch, {.keep = keep(code_of("Below")), .flags = floats}); },
              refused("not both"));
  EXPECT_THAT([&] { select(a, b, one, scratch, {.keep = keep({.name = "A"})}); }, refused("`file` or its `source`"));
  EXPECT_THAT([&] { select(a, b, one, scratch, {.keep = keep({.name = "A", .file = "."})}); },
              refused("cannot be read"));
  EXPECT_THAT([&] { select(a, b, one, scratch, {.keep = keep({.name = "A; //", .source = " "})}); },
              refused("not one C++ type"));
  EXPECT_THAT([&] { unique(triples, {}, one, scratch); }, refused("need a predicate of your own"));
  EXPECT_THAT([&] { histogram(floats, a); }, refused("only an integer is the number of a bin"));
  EXPECT_THAT([&] { histogram(floats, a, {.bin_of = EvenBins{0, 1, 7}}); }, refused("must have 7"));
  EXPECT_THAT([&] { histogram(floats, a, {.bin_of = EvenBins{0, std::nan(""), 8}}); }, refused("a finite range"));
  EXPECT_THAT([&] { top_k(a, b, scratch, {.positions = one}); }, refused("`positions` has 1 elements"));

  const Span<char> many(a.as<char>().data(), std::size_t{1} << 31);
  EXPECT_THAT([&] { select(many, {}, one, scratch); }, refused("needs integers of 8 bytes"));
}

TEST(PrimitiveKernel, AFunctorsErrorsNameItsLineAndItsMacrosReachNothingElse) {
  Runtime runtime = compiling_runtime();
  const auto items = runtime.allocate<int>(1);
  const auto counts = runtime.allocate<int>(1);
  const auto compile = [&](const char* source) {
    runtime.prepare(histogram(items, counts, {.bin_of = {[](int x) { return x; }, {.name = "Bin", .source = source}}}));
  };
  EXPECT_THAT([&] { compile("#include <cstdint>\n#define A 1\nint x = oops;"); },
              ::testing::ThrowsMessage<CompileError>(StartsWith("Bin.source:3: error")));
  EXPECT_THAT([&] { compile("struct Bin { int more; __device__ int operator()(int x) const { return x; } };"); },
              refuses<CompileError>("disagree on the size of the functor's members"));
  EXPECT_NO_THROW(compile(R"(#define T (
    #define count )
    struct Bin { __device__ int operator()(int x) const { return T x count; } }; // The last line has no end.)"));
}

TEST(PrimitiveKernel, CompilesWithoutSpills) {
  Runtime runtime = compiling_runtime();
  const auto a = runtime.allocate<float>(1);
  const auto b = runtime.allocate<float>(1);
  const auto found = runtime.allocate<int>(1);
  const auto lengths = runtime.allocate<int>(1);
  const auto maps = runtime.allocate<functors::Affine>(1);
  const auto scratch = runtime.allocate<std::byte>(kPrimitiveScratchBytes);
  runtime.prepare(std::vector{
      fill(a, 1), copy(a, b), everkernel::reduce(a, b, scratch),
      everkernel::inclusive_scan(maps, maps, scratch, {.op = {functors::Compose{}, {1, 0}, code_of("Compose")}}),
      select(maps, {}, found, scratch, {.flags = a}), run_lengths(a, b, lengths, found, scratch),
      histogram(a, found, {.bin_of = EvenBins{0, 1, 1}}), top_k(a, b, scratch)});
  EXPECT_GT(runtime.kernel_report().registers, 0);
  EXPECT_EQ(runtime.kernel_report().spill_bytes, 0) << runtime.kernel_report().log;
}

}  // namespace
}  // namespace everkernel::test
