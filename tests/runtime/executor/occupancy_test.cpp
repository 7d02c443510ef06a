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

/// Adds one to each value, and counts its tiles. `more` goes into `run`.
TypeDefinition<TallyArguments> tally(std::string_view more = "", std::string_view shared = "char unused;") {
  return {.name = "Tally",
          .source = fmt::format(R"(struct Tally {{
            struct Arguments {{ everkernel::InOut<std::uint32_t> values, tiles; }};
            struct Shared {{ {} }};
            static __device__ void run(const Arguments& on, everkernel::Tile tile, Shared&) {{
              const auto [begin, end] = tile.share(on.values.size());
              for (auto i = begin + threadIdx.x; i < end; i += everkernel::kBlockThreads) ++on.values[i];
              if (threadIdx.x == 0) atomicAdd(on.tiles.data(), 1);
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
  EXPECT_EQ(tiles_on_each_sm(runtime, sharing), 3);

  // It may have a buffer with an element for each SM.
  const auto indexing = runtime.add_type(tally(kReadsItsIndex));
  EXPECT_EQ(tiles_on_each_sm(runtime, indexing), 1);
  EXPECT_EQ(tiles_on_each_sm(runtime, sharing), 3);

  auto agreeing = tally(kReadsItsIndex);
  agreeing.blocks_per_sm = 2;
  runtime.replace_type(indexing, agreeing);
  EXPECT_EQ(tiles_on_each_sm(runtime, indexing), 2);
  EXPECT_EQ(tiles_on_each_sm(runtime, sharing), 2);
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
  EXPECT_EQ(runtime.kernel_report().blocks_per_sm, 2) << runtime.kernel_report().log;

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
