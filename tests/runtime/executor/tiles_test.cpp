// Which SM runs a tile, how many tiles there are, and which items they get.
#include <array>
#include <numeric>

#include "tests/runtime/executor/probes.hpp"

namespace everkernel::test {
namespace {

EVERKERNEL_SUITE(Tiles);

/// What one run of Counted leaves in `size` words.
std::vector<std::uint32_t> counted_once(std::uint32_t tiles, std::size_t size) {
  std::vector<std::uint32_t> words(tiles, 1 + tiles);
  words.resize(size);
  return words;
}

TEST_P(Tiles, ALongTileHoldsUpNoOther) {
  Probes probes(make_runtime(3));
  const auto tiles = probes.runtime.upload(std::vector<std::uint32_t>{100});
  for (const bool alone : {true, false}) {
    const auto words = probes.words(101);
    const auto ended = probes.words(1);
    const Task task = probes.counted({words, tiles, ended.data()});
    Graph graph;
    graph.add(task);
    (alone ? probes.runtime.submit(task) : probes.runtime.submit(probes.runtime.compile(graph))).wait();
    std::vector<std::uint32_t> expected = counted_once(100, 101);
    expected.back() = 1;
    EXPECT_EQ(probes.runtime.download(words), expected);
  }
}

TEST_P(Tiles, TheirNumberComesFromDeviceMemoryAtEachRun) {
  Probes probes(make_runtime());
  const std::uint32_t sms = probes.runtime.device().sms;
  const auto tiles = probes.words(1);
  const auto words = probes.words(20 * sms);
  const Task task = probes.counted({words, tiles});
  Graph graph;
  graph.add(task);
  const Program program = probes.runtime.compile(graph);
  for (const std::uint32_t count : {20 * sms, 0U, sms + 1, 1U, 7 * sms - 1, sms, 2 * sms}) {
    probes.runtime.copy(tiles, Span(&count, 1));
    for (const bool alone : {true, false}) {
      probes.runtime.copy(words, Span(std::vector<std::uint32_t>(words.size()).data(), words.size()));
      alone ? probes.runtime.submit(task) : probes.runtime.submit(program);
      EXPECT_EQ(probes.runtime.download(words), counted_once(count, words.size())) << count;
    }
  }
}

TEST_P(Tiles, ATaskWaitsForTheOneThatCountsItsTiles) {
  Probes probes(make_runtime());
  const auto tiles = probes.words(1);
  const auto words = probes.words(9);
  Graph graph;
  graph.add(probes.append, {tiles});
  const TaskId counted = graph.add(probes.counted, {words, tiles});
  const Program program = probes.runtime.compile(graph);
  probes.runtime.submit(program, {.runs = 8});
  // Word i is visited by the runs with i + 1 to 8 tiles.
  EXPECT_THAT(probes.runtime.download(words), ::testing::ElementsAre(44, 42, 39, 35, 30, 24, 17, 9, 0));

  const auto other = probes.words(9);
  const auto two = probes.runtime.upload(std::vector<std::uint32_t>{2});
  probes.runtime.submit(program, std::array{Change(counted, CountedArguments{other, two})}, {});
  probes.runtime.submit(program, std::array{Change(counted, CountedArguments{other, {}})}, {});
  EXPECT_EQ(probes.runtime.download(other), counted_once(2, 9));
}

TEST_P(Tiles, ATileCountThatSmsCouldDisagreeOnIsRefused) {
  Probes probes(make_runtime());
  const auto words = probes.words(4);
  const auto own_count = [&] { probes.runtime.submit(probes.counted({words, words.slice(3)})); };
  EXPECT_THAT(own_count, refuses<InvalidArgument>("TileCount of a task of type Counted"));

  const auto define = [](TypeDefinition<CountedArguments> definition) {
    definition.name = "Own";
    definition.source = "struct Own;";
    return [definition] { const TaskType<CountedArguments> type(definition); };
  };
  EXPECT_THAT(define({.scope = Scope::grid}), refuses<InvalidArgument>("only a block task"));
  EXPECT_THAT(define({.scope = Scope::streaming}), refuses<InvalidArgument>("only a block task"));
  EXPECT_THAT(define({.tiles = [](const auto&, int) { return 1; }}), refuses<InvalidArgument>("either one TileCount"));
}

TEST_P(Tiles, ForEachItemVisitsEveryItemOnce) {
  Probes probes(make_runtime());
  constexpr std::size_t kBatch = 4 * kBlockThreads;
  for (const std::size_t items : std::vector<std::size_t>{0, 1, 33, kBatch - 1, kBatch, kBatch + 1, 5 * kBatch - 400}) {
    for (const std::uint32_t tiles : {1, 2, 7}) {
      // One more, which must stay as it is.
      std::vector<std::uint32_t> values(items + 1);
      std::iota(values.begin(), values.end(), 5);
      const auto from = probes.runtime.upload(values);
      const auto to = probes.runtime.upload(values);
      probes.runtime.submit(probes.triple({from.slice(0, items), to.slice(0, items), tiles}));
      for (std::uint32_t i = 0; i < items; ++i) values[i] = 4 * values[i] + i;
      EXPECT_EQ(probes.runtime.download(to), values) << items << " items in " << tiles << " tiles";
    }
  }
}

TEST_P(Tiles, ForEachItemServesAStreamingTasksFewerThreads) {
  Runtime runtime = on_gpu() ? make_runtime() : compiling_runtime();
  struct Arguments {
    InOut<std::uint32_t> values;
  };
  const auto increment = runtime.add_type<Arguments>({.name = "Increment",
                                                      .source = R"(#include <everkernel/for_each.hpp>
    struct Increment {
      struct Arguments { everkernel::InOut<std::uint32_t> values; };
      static __device__ void run(const Arguments& a, everkernel::StreamingTile& tile) {
        everkernel::for_each_item<2>(tile, a.values.size(), [&](std::size_t i) { return a.values[i] + 1; },
                                     [&](std::size_t i, std::uint32_t value) { a.values[i] = value; });
      }
    };)",
                                                      .scope = Scope::streaming,
                                                      .tiles = [](const Arguments&, int) { return 1; },
                                                      .cpu =
                                                          [](const Arguments& a, Tile) {
                                                            for (std::size_t i = 0; i < a.values.size(); ++i)
                                                              ++a.values[i];
                                                          }});
  const auto values = runtime.allocate<std::uint32_t>(5 * kStreamingThreads - 3);
  runtime.submit(increment({values}));
  EXPECT_THAT(runtime.download(values), ::testing::Each(1));
}

}  // namespace
}  // namespace everkernel::test
