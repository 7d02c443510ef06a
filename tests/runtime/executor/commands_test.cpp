// What one submit does: tiles, arguments, Changes and repeats.
#include <array>
#include <atomic>
#include <numeric>
#include <thread>

#include "tests/runtime/executor/probes.hpp"

namespace everkernel::test {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;

EVERKERNEL_SUITE(Commands);
EVERKERNEL_SUITE(Changes);
EVERKERNEL_SUITE(Repeats);

TEST(Probes, CompileForTheGpu) { EXPECT_GT(Probes(compiling_runtime()).runtime.kernel_report().registers, 0); }

TEST_P(Commands, EveryTileRunsOnceWhateverTheirNumber) {
  Probes probes(make_runtime());
  const std::size_t sms = probes.runtime.device().sms;
  for (const std::size_t tiles : {std::size_t{0}, std::size_t{1}, sms - 1, sms, sms + 1, 5 * sms + 2}) {
    const auto counts = probes.words(1000);
    Graph graph;
    graph.add(probes.visit, {counts, tiles});
    probes.runtime.submit(probes.runtime.compile(graph));
    probes.runtime.submit(probes.visit({counts, tiles})).wait();
    EXPECT_THAT(probes.runtime.download(counts), Each(2 * tiles));
  }
  EXPECT_THAT([&] { probes.runtime.submit(probes.visit({.tiles = (std::size_t{1} << 31) + 1})); },
              refuses<InvalidArgument>("Visit asks for 2147483649 tiles"));
}

TEST_P(Commands, AnEmptyGraphRunsOnAFreshRuntime) {
  Runtime runtime = make_runtime();
  const Ticket ticket = runtime.submit(runtime.compile(Graph()), {.runs = 3});
  ticket.wait();
  EXPECT_TRUE(ticket.ready());
}

template <class Arguments>
void expect_arguments_arrive(Probes& probes, const TaskType<Arguments>& type) {
  Arguments arguments{};
  const std::size_t count = std::size(arguments.values);
  const auto out = probes.words(3 * count);
  const auto aim = [&](std::size_t part) -> const Arguments& {
    arguments.out = out.slice(part * count, count);
    std::iota(std::begin(arguments.values), std::end(arguments.values), part * count);
    return arguments;
  };
  Graph graph;
  const TaskId task = graph.add(type, aim(0));
  const Program program = probes.runtime.compile(graph);
  probes.runtime.submit(program, std::array{Change(task, aim(1))}, {});
  probes.runtime.submit(type(aim(2)));
  probes.runtime.submit(program).wait();

  std::vector<std::uint32_t> expected(3 * count);
  std::iota(expected.begin(), expected.end(), 0);
  EXPECT_EQ(probes.runtime.download(out), expected);
}

TEST_P(Commands, ArgumentsOfUpTo4KiBAreCopiedAtSubmit) {
  Probes probes(make_runtime());
  expect_arguments_arrive(probes, probes.unpack_medium);
  expect_arguments_arrive(probes, probes.unpack_largest);
}

TEST_P(Commands, ATaskReadsItsSizeFromAnEarlierOne) {
  Probes probes(make_runtime());
  const auto size = probes.words(1);
  const auto counts = probes.words(5);
  Graph graph;
  graph.add(probes.append, {size});
  graph.add(probes.visit, {counts, 2, size});
  probes.runtime.submit(probes.runtime.compile(graph), {.runs = 3}).wait();
  EXPECT_THAT(probes.runtime.download(counts), ElementsAre(6, 4, 2, 0, 0));
}

TEST_P(Commands, WhatBelongsToNoRuntimeOrAnotherIsRefused) {
  Probes probes(make_runtime());
  Runtime other({.device = Device::cpu, .sms = 1});
  const Program program = probes.runtime.compile(Graph());
  EXPECT_THAT([&] { other.submit(program); }, refuses<InvalidArgument>("another Runtime"));
  EXPECT_THAT([&] { other.submit(Program()); }, refuses<InvalidArgument>("Runtime::compile"));
  EXPECT_THAT([&] { other.submit(probes.append({})); }, refuses<InvalidArgument>("Runtime::prepare"));
  EXPECT_EQ(other.statistics().commands, 0U);
  EXPECT_EQ(other.statistics().kernel_builds, 0U);
}

TEST_P(Changes, ValuesBuffersAndTilesChangeForOneSubmitWithoutCompiling) {
  Probes probes(make_runtime());
  const auto log = probes.words(4);
  const auto counts = probes.words(1000);
  const auto other_counts = probes.words(1000);
  Graph graph;
  const TaskId append = graph.add(probes.append, {log, 10});
  const TaskId visit = graph.add(probes.visit, {counts, 2});
  const Program program = probes.runtime.compile(graph);

  probes.runtime.submit(
      program, std::array{Change(visit, VisitArguments{other_counts, 300}), Change(append, probes.append({log, 20}))},
      {});
  probes.runtime.submit(program, std::array{Change(visit, VisitArguments{counts, 0})}, {});
  probes.runtime.submit(program).wait();
  EXPECT_THAT(probes.runtime.download(log), ElementsAre(3, 20, 10, 10));
  EXPECT_THAT(probes.runtime.download(counts), Each(2));
  EXPECT_THAT(probes.runtime.download(other_counts), Each(300));
  EXPECT_EQ(probes.runtime.statistics().kernel_builds, 1U);
}

TEST_P(Changes, AsManyAsTheLimitAllArrive) {
  Probes probes(make_runtime());
  const auto logs = probes.words(2 * kMaxChanges);
  Graph graph;
  std::array<AppendArguments, kMaxChanges> arguments{};
  std::vector<Change> changes;
  std::vector<std::uint32_t> expected;
  for (std::uint32_t i = 0; i < kMaxChanges; ++i) {
    arguments[i] = {logs.slice(2 * i, 2), 100 + i};
    changes.emplace_back(graph.add(probes.append, {logs.slice(2 * i, 2)}), arguments[i]);
    expected.insert(expected.end(), {1, 100 + i});
  }
  probes.runtime.submit(probes.runtime.compile(graph), changes, {}).wait();
  EXPECT_EQ(probes.runtime.download(logs), expected);
}

TEST_P(Changes, BadOnesAreRefusedAndQueueNothing) {
  Probes probes(make_runtime());
  const auto logs = probes.words(2);
  const auto out = probes.words(1020);
  const AppendArguments first{logs.slice(0, 1)};
  const LargestArguments large{out};
  Graph graph;
  const TaskId one = graph.add(probes.append, first);
  const TaskId two = graph.add(probes.append, {logs.slice(1, 1)});
  std::vector<Change> too_large;
  too_large.reserve(5);
  for (int i = 0; i < 5; ++i) too_large.emplace_back(graph.add(probes.unpack_largest, large), large);
  const Program program = probes.runtime.compile(graph);
  const TaskId late = graph.add(probes.append, first);
  const TaskId foreign = Graph().add(probes.append, first);

  const auto expect_refused = [&](const std::vector<Change>& changes, const char* why) {
    EXPECT_THAT([&] { probes.runtime.submit(program, changes, {}); }, refuses<InvalidArgument>(why));
  };
  expect_refused({Change(foreign, first)}, "not in this Program");
  expect_refused({Change(late, first)}, "not in this Program");
  expect_refused({Change(one, VisitArguments{})}, "task 0 (Append) is of another type");
  expect_refused({Change(one, probes.visit({}))}, "task 0 (Append) is of another type");
  expect_refused({Change(one, first), Change(one, first)}, "two Changes for task 0");
  expect_refused({Change(two, first)}, "task 0 (Append) and task 1 (Append) use the same memory");
  expect_refused(std::vector(kMaxChanges + 1, Change(one, first)), "at most 32 Changes");
  expect_refused(too_large, "at most 16384 bytes");
  EXPECT_EQ(probes.runtime.statistics().commands, 0U);

  too_large.pop_back();
  probes.runtime.submit(program, too_large, {}).wait();
  EXPECT_THAT(probes.runtime.download(logs), ElementsAre(1, 1));
}

TEST_P(Repeats, EndAtTheFlagOrTheCountWhicheverComesFirst) {
  Probes probes(make_runtime());
  const auto log = probes.words(1);
  const auto stop = probes.words(1);
  const auto counts = probes.words(500);
  const Task task = probes.append({.log = log, .stop = stop, .limit = 7});
  Graph graph;
  graph.add(task);
  graph.add(probes.visit, {counts, 200});
  const Program program = probes.runtime.compile(graph);

  const std::pair<SubmitOptions, std::uint32_t> cases[] = {
      {{.runs = 9}, 9}, {{.until = stop}, 7}, {{.until = stop, .runs = 4}, 4}, {{.until = stop, .runs = 20}, 7}};
  std::uint32_t total = 0;
  for (const auto& [repeat, runs] : cases) {
    probes.runtime.upload(log, std::array{0U});
    probes.runtime.submit(task, repeat).wait();
    EXPECT_EQ(probes.first(log), runs);
    probes.runtime.upload(log, std::array{0U});
    probes.runtime.submit(program, repeat).wait();
    EXPECT_EQ(probes.first(log), runs);
    total += runs;
  }
  EXPECT_THAT(probes.runtime.download(counts), Each(200 * total));
  for (const std::uint32_t runs : {0U, ~0U}) {
    EXPECT_THAT([&] { probes.runtime.submit(program, {.runs = runs}); }, refuses<InvalidArgument>("runs must be"));
  }
}

TEST_P(Repeats, TheNextCommandWaitsForTheLastRunAndMayClearTheFlag) {
  Probes probes(make_runtime());
  const auto log = probes.words(7);
  const auto stop = probes.words(1);
  probes.runtime.submit(probes.append({log, 1, stop, 3}), {.until = stop});
  probes.runtime.submit(probes.append({log, 2, stop, 6}), {.until = stop}).wait();
  EXPECT_THAT(probes.runtime.download(log), ElementsAre(6, 1, 1, 1, 2, 2, 2));
}

TEST_P(Repeats, ALoneTileAfterTheLastRunLeavesNoSmBehind) {
  RuntimeOptions impatient = options(on_gpu() ? 0 : 4);
  impatient.deadline = std::chrono::seconds(5);
  Probes probes((Runtime(impatient)));
  const auto log = probes.words(1);
  const auto stop = probes.runtime.upload(std::array{1U});
  const auto counts = probes.words(500);
  const Task everywhere = probes.visit({counts, 200});
  for (int i = 0; i < 100; ++i) {
    probes.runtime.submit(everywhere, {.until = stop});
    probes.runtime.submit(probes.append({.log = log}));
  }
  probes.runtime.submit(everywhere).wait();
  EXPECT_THAT(probes.runtime.download(counts), Each(200 * 101));
}

TEST_P(Repeats, TheHostCanSetTheFlag) {
  Probes probes(make_runtime());
  const auto stop = probes.runtime.allocate<std::uint32_t>(1, Memory::host);
  const auto met = probes.words(1);
  Latch latch(probes);
  const Ticket ticket = probes.runtime.submit(latch.task(met), {.until = stop});
  latch.await_entry();
  latch.open();
  std::this_thread::sleep_for(std::chrono::milliseconds(5));
  EXPECT_FALSE(ticket.ready());
  std::atomic_ref(*stop.data()).store(1);
  ticket.wait();
  EXPECT_GE(probes.first(met), 1U);
}

}  // namespace
}  // namespace everkernel::test
