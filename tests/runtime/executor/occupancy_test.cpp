// Several blocks on an SM: which kernels get them, what tasks see of that, and that the protocol holds.
#include <everkernel/primitives.hpp>
#include <everkernel/sort.hpp>

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <numeric>
#include <random>
#include <thread>

#include "jit/architectures.hpp"
#include "runtime/executor/kernel_builder.hpp"
#include "runtime/executor/program.hpp"
#include "runtime/graph/private.hpp"
#include "tests/runtime/executor/probes.hpp"

namespace everkernel::test {
namespace {

using namespace std::chrono_literals;
using ::testing::AllOf;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::Field;

struct TallyArguments {
  InOut<std::uint32_t> values;
  InOut<std::uint32_t> tiles;
};

/// Adds one to each value, and counts its tiles without learning the count. `more` goes into `run`.
TypeDefinition<TallyArguments> tally(std::string_view more = "", std::string_view shared = "char unused;") {
  return {.name = "Tally",
          .source = fmt::format(R"(struct Tally {{
            struct Arguments {{ everkernel::InOut<std::uint32_t> values, tiles; }};
            struct Shared {{ {} }};
            static __device__ void run(const Arguments& on, everkernel::Tile tile, Shared&) {{
              const auto [begin, end] = tile.share(on.values.size());
              for (auto i = begin + threadIdx.x; i < end; i += everkernel::kBlockThreads) ++on.values[i];
              if (threadIdx.x == 0) asm volatile("red.relaxed.gpu.global.add.u32 [%0], 1;" ::"l"(on.tiles.data()));
              {}
            }}
          }};)",
                                shared, more),
          .cpu = [](const TallyArguments& on, Tile tile) {
            const auto [begin, end] = tile.share(on.values.size());
            for (std::size_t i = begin; i < end; ++i) ++on.values[i];
            ++std::atomic_ref(on.tiles[0]);
          }};
}

constexpr const char* kReadsItsIndex = "if (on.tiles.size() > 1) on.tiles[1 + tile.index] = 0;";

class Occupancy : public OnBothExecutors {
 protected:
  static Runtime whole_runtime(int trace_tasks = 0) {
    if (on_gpu()) return Runtime({.device = Device::gpu, .trace_tasks = trace_tasks});
    return Runtime({.device = Device::cpu, .sms = 2, .check_architecture = 90, .trace_tasks = trace_tasks});
  }

  /// Runs one task, and tells how many tiles it had for each SM.
  static int tiles_on_each_sm(Runtime& runtime, const TaskType<TallyArguments>& type) {
    const auto values = runtime.allocate<std::uint32_t>(5000);
    const auto tiles = runtime.allocate<std::uint32_t>(1);
    runtime.submit(type({values, tiles}));
    EXPECT_THAT(runtime.download(values), Each(1));
    return static_cast<int>(runtime.download(tiles)[0]) / runtime.device().sms;
  }
};
INSTANTIATE_TEST_SUITE_P(On, Occupancy, ::testing::Values(Device::cpu, Device::gpu),
                         [](const auto& info) { return info.param == Device::gpu ? "gpu" : "cpu"; });

TEST_P(Occupancy, ATypeGetsMoreTilesOnlyIfItCannotTellOrAgrees) {
  Runtime runtime = whole_runtime();
  const auto sharing = runtime.add_type(tally());
  // Nobody has seen what its CPU version does.
  EXPECT_EQ(tiles_on_each_sm(runtime, sharing), on_gpu() ? 3 : 1);

  // It may have a buffer with an element for each SM.
  const auto indexing = runtime.add_type(tally(kReadsItsIndex));
  EXPECT_EQ(tiles_on_each_sm(runtime, indexing), 1);
  EXPECT_EQ(tiles_on_each_sm(runtime, sharing), on_gpu() ? 3 : 1);

  auto agreeing = tally(kReadsItsIndex);
  agreeing.blocks_per_sm = 2;
  runtime.replace_type(indexing, agreeing);
  EXPECT_EQ(tiles_on_each_sm(runtime, indexing), 2);
  EXPECT_EQ(tiles_on_each_sm(runtime, sharing), on_gpu() ? 2 : 1);
}

TEST_P(Occupancy, AGridTypeKeepsItsGridWhileAnotherTypeGains) {
  struct Arguments {
    In<std::uint32_t> values;
    InOut<std::uint32_t> of_sm;
    InOut<std::uint32_t> seen;
  };
  // Each block posts a value, and after a barrier adds up all that were posted.
  const TaskType<Arguments> meeting({.name = "Meeting",
                                     .source = R"(#include <cooperative_groups.h>
        __device__ __noinline__ unsigned blocks() { return gridDim.x; }
        struct Meeting {
          struct Arguments { everkernel::In<std::uint32_t> values; everkernel::InOut<std::uint32_t> of_sm, seen; };
          static __device__ void run(const Arguments& on, everkernel::Tile tile) {
            if (threadIdx.x == 0) on.of_sm[blockIdx.x] = on.values[on.values.size() - 1 - tile.index];
            cooperative_groups::this_grid().sync();
            for (unsigned i = 0; i < blocks() && threadIdx.x == 0; ++i) on.seen[tile.index] += on.of_sm[i];
          }
        };)",
                                     .scope = Scope::grid,
                                     .cpu = [](const Arguments& on, Tile) {
                                       for (std::size_t i = 0; i < on.seen.size(); ++i) {
                                         on.seen[i] += on.values[i] * on.seen.size();
                                       }
                                     }});
  Runtime runtime = whole_runtime();
  const std::size_t sms = runtime.device().sms;
  const auto values = runtime.allocate<std::uint32_t>(5000);
  const auto tiles = runtime.allocate<std::uint32_t>(1);
  // Any further block would leave its mark beyond the first third.
  const auto of_block = runtime.allocate<std::uint32_t>(3 * sms);
  const auto seen = runtime.allocate<std::uint32_t>(sms);
  const Task meet = meeting({values, of_block, seen});
  const TaskType<TallyArguments> sharing(tally());
  auto whole_grid = tally("cooperative_groups::this_grid().sync();");
  whole_grid.source.insert(0, "#include <cooperative_groups.h>\n");
  whole_grid.scope = Scope::grid;
  whole_grid.blocks_per_sm = 3;

  Graph graph;
  graph.add(sharing, {values, tiles});
  graph.add(meet);
  graph.add(TaskType<TallyArguments>(whole_grid), {values, tiles});
  graph.add(meet);
  graph.add(sharing, {values, tiles});
  runtime.submit(runtime.compile(graph));
  runtime.submit(meet);
  EXPECT_EQ(runtime.kernel_report().blocks_per_sm, 3);
  EXPECT_THAT(runtime.download(seen), Each((1 + 2 + 3) * sms));
  EXPECT_THAT(runtime.download(of_block.slice(sms)), Each(0));
}

TEST_P(Occupancy, ANewKernelPlacesProgramsAgainBeforeTheirSubmit) {
  Runtime runtime = whole_runtime();
  const auto sharing = runtime.add_type(tally());
  const auto indexing = runtime.add_type(tally(kReadsItsIndex));
  const auto values = runtime.allocate<std::uint32_t>(5000);
  const auto tiles = runtime.allocate<std::uint32_t>(1);
  const auto stop = runtime.allocate<std::uint32_t>(1, Memory::host);
  Graph graph;
  graph.add(indexing, {values, tiles});
  const Program program = runtime.compile(graph);
  const auto blocks_with_tiles = [&] {
    return std::ranges::count_if(detail::Private::state(program)->placement.lists,
                                 [](const auto& list) { return list.front().tiles > 0; });
  };
  const int sms = runtime.device().sms;
  EXPECT_EQ(blocks_with_tiles(), sms);

  // First only the task's tiles change, and then the kernel's blocks too.
  auto agreeing = tally(kReadsItsIndex);
  const auto idle_tiles = runtime.allocate<std::uint32_t>(1);
  for (const int blocks : {3, 2}) {
    agreeing.blocks_per_sm = blocks;
    runtime.replace_type(indexing, agreeing);
    ASSERT_EQ(blocks_with_tiles(), blocks * sms);
    std::atomic_ref(*stop.data()) = 0;
    runtime.submit(sharing({{}, idle_tiles}), {.until = stop});
    const Ticket ticket = runtime.submit(program);
    std::atomic_ref(*stop.data()) = 1;
    ticket.wait();
  }
  EXPECT_THAT(runtime.download(values), Each(2));
  EXPECT_THAT(runtime.download(tiles), ElementsAre(5 * sms));
}

TEST_P(Occupancy, ProgramsAndTracesOutliveAChangeInTheNumberOfBlocks) {
  Runtime runtime = whole_runtime(16);
  auto definition = tally();
  definition.scope = Scope::grid;
  const auto type = runtime.add_type(definition);
  const auto values = runtime.allocate<std::uint32_t>(5000);
  const auto tiles = runtime.allocate<std::uint32_t>(1);
  Graph graph;
  graph.add(type, {values, tiles});
  graph.repeat({.runs = 2}, [&] { graph.add(fill(tiles, 0U)); });
  graph.add(type, {values, tiles});
  const Program program = runtime.compile(graph);

  int runs = 0;
  for (const int blocks : {1, 3, 1}) {
    definition.blocks_per_sm = blocks > 1 ? blocks : 0;
    runtime.replace_type(type, definition);
    EXPECT_EQ(runtime.kernel_report().blocks_per_sm, blocks);
    runtime.submit(program);
    EXPECT_THAT(runtime.download(values), Each(2 * ++runs));
    EXPECT_THAT(runtime.download(tiles), ElementsAre(on_gpu() ? blocks * runtime.device().sms : 1));
  }
  EXPECT_THAT(runtime.take_trace().times(),
              ::testing::Contains(AllOf(Field(&TaskTimes::type, "Tally"), Field(&TaskTimes::tasks, 6))));
}

TEST_P(Occupancy, ALateTileTimesOutAndTheRuntimeGoesOn) {
  RuntimeOptions impatient = options();
  impatient.deadline = on_gpu() ? 100ms : 400ms;
  Probes probes = crowded_probes(impatient);
  Latch latch(probes);
  const auto met = probes.words(1);
  const auto bytes = probes.runtime.allocate<std::uint8_t>(1000);
  Graph graph;
  graph.add(latch.task(met));
  graph.add(probes.mix(Scope::grid), {.bytes = bytes, .salt = 1});
  const Program program = probes.runtime.compile(graph);
  EXPECT_THAT([&] { probes.runtime.submit(program).wait(); }, refuses<Timeout>("task 0 (Meet) is still running."));
  latch.open();
  probes.runtime.submit(program).wait();
  EXPECT_THAT(probes.runtime.download(bytes), Each(1));
}

TEST_P(Occupancy, NoSubmitIsLostWhileTheKernelParks) {
  RuntimeOptions restless = options();
  restless.idle_time = 10us;
  Probes probes = crowded_probes(restless);
  const auto counts = probes.words(1);
  const std::size_t blocks = 3 * static_cast<std::size_t>(probes.runtime.device().sms);
  std::minstd_rand random;
  std::uint32_t expected = 0;
  for (int submit = 0; submit < 200; ++submit) {
    const std::size_t tiles = std::array{std::size_t{1}, std::size_t{1}, blocks, 2 * blocks + 1}[random() % 4];
    const Ticket ticket = probes.runtime.submit(probes.visit({counts, tiles}));
    expected += tiles;
    if (random() % 4 == 0) ticket.wait();
    std::this_thread::sleep_for(1us * (random() % 20));
  }
  EXPECT_EQ(probes.first(counts), expected);
}

TEST_P(Occupancy, TheSortAndTheScanShareAnSmOnlyForAUsersType) {
  Runtime runtime = whole_runtime();
  const auto type = TaskType<TallyArguments>(tally());
  // Sorted by one block, held by all, and streamed.
  const std::size_t sms = runtime.device().sms;
  for (const std::size_t count : {std::size_t{2000}, 5000 * sms, 30'000 * sms}) {
    std::mt19937_64 random(count);
    std::vector<std::uint64_t> unsorted(count);
    for (std::uint64_t& key : unsorted) key = random() >> 44;
    std::vector<std::uint32_t> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](std::uint32_t i) { return unsorted[i]; });

    const auto keys = runtime.upload(unsorted);
    const auto ones = runtime.allocate<std::uint32_t>(count);
    const auto values = runtime.allocate<std::uint32_t>(count);
    const auto tiles = runtime.allocate<std::uint32_t>(1);
    const auto scratch = runtime.allocate<std::byte>(
        std::max(kPrimitiveScratchBytes, sort_scratch_bytes<std::uint64_t, std::uint32_t>(count)));
    Graph graph;
    graph.add(type, {ones, tiles});
    graph.add(exclusive_scan(ones, values, scratch));
    graph.add(sort_pairs(keys, values, scratch, {.end_bit = 20}));
    runtime.submit(runtime.compile(graph));
    EXPECT_TRUE(runtime.download(values) == order) << count;
  }
  // Half of 99 KiB is too little for them.
  const bool has_room = !on_gpu() || detail::architecture_numbered(runtime.device().architecture).shared_kib > 99;
  EXPECT_EQ(runtime.kernel_report().blocks_per_sm, has_room ? 2 : 1) << runtime.kernel_report().log;

  Runtime without = whole_runtime();
  const auto words = without.allocate<std::uint32_t>(1);
  without.prepare(std::array{exclusive_scan(words, words, without.allocate<std::byte>(kPrimitiveScratchBytes))});
  EXPECT_EQ(without.kernel_report().blocks_per_sm, 1);
}

int blocks_for(const TypeDefinition<TallyArguments>& definition, int architecture = 90) {
  Runtime runtime(
      {.device = Device::cpu, .sms = 1, .check_architecture = architecture, .on_warning = [](const std::string& text) {
         ADD_FAILURE() << text;
       }});
  runtime.add_type(definition);
  return runtime.kernel_report().blocks_per_sm;
}

std::string holding(int floats) {
  return fmt::format(R"(volatile auto* words = on.values.data();
                        std::uint32_t held[{0}];
                        _Pragma("unroll") for (int i = 0; i < {0}; ++i) held[i] = words[i];
                        _Pragma("unroll") for (int i = 0; i < {0}; ++i) words[i] = held[{0} - 1 - i];)",
                     floats);
}

TEST(BlocksOnAnSm, AreAsManyAsRegistersAndSharedMemoryAllow) {
  EXPECT_EQ(blocks_for(tally(holding(60))), 2);
  EXPECT_EQ(blocks_for(tally(holding(100))), 1);
  // A third of an H100's 228 KiB, less what the driver and the kernel keep.
  EXPECT_EQ(blocks_for(tally("", "char bytes[75 * 1024 - 5888];")), 3);
  EXPECT_EQ(blocks_for(tally("", "char bytes[75 * 1024 - 5887];")), 2);
  EXPECT_EQ(blocks_for(tally("", "char bytes[75 * 1024 - 5888];"), 86), 1);
  EXPECT_EQ(blocks_for(tally("__shared__ volatile int word; word = 1;", "char bytes[75 * 1024 - 5888];")), 2);

  auto too_hopeful = tally(holding(140));
  too_hopeful.blocks_per_sm = 2;
  EXPECT_EQ(blocks_for(too_hopeful), 1);
}

TEST(BlocksOnAnSm, GiveNoMoreTilesToATypeThatCouldNumberThemItself) {
  Runtime runtime({.compile_for = 90});
  Graph graph;
  graph.add(TaskType<TallyArguments>(tally()), {});
  graph.add(TaskType<TallyArguments>(tally("if (threadIdx.x == 0) on.tiles[1 + atomicAdd(&on.tiles[0], 1)] = 0;")), {});
  const Program program = runtime.compile(graph);
  const auto tiles = [](int count) { return Field(&detail::TaskShape::tiles, count); };
  const int sms = runtime.device().sms;
  EXPECT_THAT(detail::Private::state(program)->shapes, ElementsAre(tiles(3 * sms), tiles(sms)));
}

TEST(BlocksOnAnSm, HideNoSpillOfALaterKernel) {
  KernelReport several;
  several.spill_bytes = 100;
  several.blocks_per_sm = 2;
  KernelReport one;
  one.spill_bytes = 8;
  EXPECT_EQ(detail::regressions(one, several), "");
  EXPECT_THAT(detail::regressions(several, one), ::testing::HasSubstr("spills 8 bytes"));
  EXPECT_EQ(detail::regressions(one, one), "");
}

TEST(BlocksOnAnSm, AreOneWhereATypeOrTheRuntimeCountsOnThat) {
  EXPECT_EQ(blocks_for(tally("on.tiles[blockIdx.x] = 0;")), 1);
  auto definition = tally();
  definition.blocks_per_sm = 1;
  EXPECT_EQ(blocks_for(definition), 1);

  for (const int sms : {0, 4}) {
    Runtime runtime({.sms = sms, .compile_for = 90});
    runtime.add_type(tally());
    EXPECT_EQ(runtime.kernel_report().blocks_per_sm, sms == 0 ? 3 : 1);
  }

  const auto define = [&] { const TaskType<TallyArguments> type(definition); };
  definition.blocks_per_sm = -1;
  EXPECT_THAT(define, refuses<InvalidArgument>("must not be negative"));
  definition.blocks_per_sm = 2;
  definition.scope = Scope::streaming;
  EXPECT_THAT(define, refuses<InvalidArgument>("needs the whole SM"));
}

}  // namespace
}  // namespace everkernel::test
