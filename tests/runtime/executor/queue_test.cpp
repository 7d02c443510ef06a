// The protocol between the host and the resident kernel: launches, parking, slots and lifetimes.
#include <array>
#include <future>
#include <numeric>
#include <thread>

#include "runtime/executor/engine.hpp"
#include "tests/runtime/executor/probes.hpp"

namespace everkernel::test {
namespace {

using namespace std::chrono_literals;
using ::testing::Each;

/// The log of `count` appends of 1, 2, 3 and so on.
std::vector<std::uint32_t> log_in_order(std::uint32_t count) {
  std::vector<std::uint32_t> log(count + 1, count);
  std::iota(log.begin() + 1, log.end(), 1);
  return log;
}

/// All numbers of its protocol start from `origin`.
Runtime starting_at(std::uint32_t origin, const RuntimeOptions& options) {
  Runtime runtime({.device = Device::cpu, .sms = 1});
  detail::Private::engine(runtime) = detail::Engine::make(options, origin);
  return runtime;
}

EVERKERNEL_SUITE(Queue);

TEST_P(Queue, ManyCommandsTakeOneLaunchAndParkEndsIt) {
  RuntimeOptions patient = options();
  patient.idle_time = patient.longest_stay = 60s;
  Probes probes{Runtime(patient)};
  const auto log = probes.words(102);
  for (std::uint32_t i = 1; i <= 100; ++i) probes.runtime.submit(probes.append({log, i})).wait();
  EXPECT_EQ(probes.runtime.statistics().launches, 1U);
  probes.runtime.park();
  probes.runtime.submit(probes.append({log, 101})).wait();
  EXPECT_EQ(probes.runtime.statistics().launches, 2U);
  EXPECT_EQ(probes.runtime.download(log), log_in_order(101));
}

TEST_P(Queue, AnAllocationParksAnIdleKernelInsteadOfWaitingForIt) {
  RuntimeOptions patient = options();
  patient.idle_time = patient.longest_stay = 60s;
  Probes probes{Runtime(patient)};
  const auto log = probes.words(3);
  probes.runtime.submit(probes.append({log, 1})).wait();
  const auto more = probes.runtime.allocate<std::uint32_t>(1);
  probes.runtime.submit(probes.append({log, 2})).wait();
  EXPECT_EQ(probes.runtime.statistics().launches, 2U);
}

TEST_P(Queue, SubmitWhileParkingIsNotLost) {
  RuntimeOptions restless = options();
  restless.idle_time = 2us;
  Probes probes{Runtime(restless)};
  const std::uint32_t count = on_gpu() ? 4000 : 300;
  const auto log = probes.words(count + 1);
  for (std::uint32_t i = 1; i <= count; ++i) {
    probes.runtime.submit(probes.append({log, i})).wait();
    // The pauses sweep the moment at which the kernel decides to leave.
    for (const std::uint64_t began = detail::now_ns(); detail::now_ns() - began < i % 100 * 150;) {
    }
  }
  EXPECT_EQ(probes.runtime.download(log), log_in_order(count));
  EXPECT_GT(probes.runtime.statistics().launches, 1U);
}

TEST_P(Queue, TheKernelLeavesAfterItsLongestStayThoughNeverIdleForLong) {
  RuntimeOptions brief = options();
  brief.idle_time = 60s;
  brief.longest_stay = 1ms;
  Probes probes{Runtime(brief)};
  const auto log = probes.words(1);
  const auto limit = std::chrono::steady_clock::now() + 10s;
  std::uint32_t count = 0;
  for (; probes.runtime.statistics().launches < 4 && std::chrono::steady_clock::now() < limit; ++count) {
    probes.runtime.submit(probes.append({log}));
  }
  EXPECT_EQ(probes.runtime.statistics().launches, 4U);
  EXPECT_EQ(probes.first(log), count);
}

TEST_P(Queue, SubmitBlocksOnlyWhileAllSlotsAreTaken) {
  Probes probes(make_runtime());
  const auto log = probes.words(301);
  const auto met = probes.words(1);
  Latch latch(probes);
  const Ticket held = probes.runtime.submit(latch.task(met));
  for (std::uint32_t i = 1; i < detail::kQueueSlots; ++i) probes.runtime.submit(probes.append({log, i}));
  EXPECT_FALSE(held.ready());

  const std::jthread opener([&] {
    std::this_thread::sleep_for(10ms);
    latch.open();
  });
  for (std::uint32_t i = detail::kQueueSlots; i <= 300; ++i) probes.runtime.submit(probes.append({log, i}));
  EXPECT_TRUE(held.ready());
  EXPECT_EQ(probes.runtime.download(log), log_in_order(300));
  EXPECT_EQ(probes.first(met), 1U);
}

TEST_P(Queue, ThreadsSubmitAllocateAndParkAtOnce) {
  Probes probes(make_runtime());
  const auto total = probes.words(1);
  Graph graph;
  graph.add(probes.append, {total});
  const Program shared = probes.runtime.compile(graph);
  const auto work = [&] {
    const auto log = probes.words(61);
    for (std::uint32_t i = 1; i <= 60; ++i) {
      probes.runtime.submit(shared);
      probes.runtime.submit(probes.visit({probes.words(100), 5}));
      const Ticket ticket = probes.runtime.submit(probes.append({log, i}));
      if (i % 7 == 0) ticket.wait();
      if (i % 25 == 0) probes.runtime.park();
    }
    EXPECT_EQ(probes.runtime.download(log), log_in_order(60));
  };
  { const std::array threads{std::jthread(work), std::jthread(work), std::jthread(work)}; }
  EXPECT_EQ(probes.first(total), 180U);
}

TEST_P(Queue, NumbersCrossTheirWrap) {
  Runtime runtime = starting_at(0U - 70, options());
  Probes probes(runtime);
  const auto log = probes.words(241);
  const auto stop = probes.words(1);
  const auto counts = probes.words(240);
  Graph graph;
  const TaskId append = graph.add(probes.append, {log, 0, stop});
  graph.add(probes.visit, {counts, 200, log});
  graph.add(probes.mix(Scope::grid), {});
  const Program program = runtime.compile(graph);

  // Commands, rounds, counters and launches all cross.
  std::vector<std::uint32_t> expected_log{240};
  std::vector<std::uint32_t> expected_counts;
  for (std::uint32_t i = 1; i <= 120; ++i) {
    runtime.submit(program, std::array{Change(append, AppendArguments{log, i, stop, 2 * i})}, {.until = stop});
    if (i % 4 != 0) runtime.park();
    expected_log.insert(expected_log.end(), {i, i});
    expected_counts.insert(expected_counts.begin(), {200 * 2 * i, 200 * (2 * i - 1)});
  }
  EXPECT_EQ(runtime.download(log), expected_log);
  EXPECT_EQ(runtime.download(counts), expected_counts);
  EXPECT_GT(runtime.statistics().launches, 70U);
}

// A task of one tile that is submitted alone involves one SM only, so the others may fall far behind.
TEST_P(Queue, RunsOfLoneTilesKeepTheirOrderWithCommandsForAllSms) {
  constexpr std::uint32_t kTiles = 150;
  for (const std::uint32_t origin : {0U, (1U << 31) - 300, 0U - 300}) {
    Probes probes(starting_at(origin, options()));
    const auto size = probes.words(1);
    const auto counts = probes.words(1000);
    Graph graph;
    graph.add(probes.visit, {counts, kTiles, size});
    const Program program = probes.runtime.compile(graph);

    std::vector<std::uint32_t> expected(counts.size());
    std::uint32_t total = 0;
    for (const std::uint32_t run : {1, 63, 64, 65, 2, 200, 0, 127, 128}) {
      for (std::uint32_t i = 0; i < run; ++i) {
        probes.runtime.submit(probes.append({size}));
        if (i == 100 && run != 200) probes.runtime.park();
      }
      run % 2 == 0 ? probes.runtime.submit(program) : probes.runtime.submit(probes.visit({counts, kTiles, size}));
      total += run;
      for (std::uint32_t i = 0; i < total; ++i) expected[i] += kTiles;
    }
    EXPECT_EQ(probes.runtime.download(counts), expected);
  }
}

TEST_P(Queue, BuffersAndProgramsOutliveTheCommandsThatUseThem) {
  Probes probes(make_runtime());
  const auto met = probes.words(1);
  const auto counts = probes.words(8);
  // So large that freeing it takes the pages away.
  auto size = probes.runtime.upload(std::vector<std::uint32_t>(1 << 20, 8));
  Latch latch(probes);
  Graph graph;
  graph.add(probes.visit, {counts, 3, size});
  Program program = probes.runtime.compile(graph);
  probes.runtime.submit(latch.task(met));
  const Ticket ticket = probes.runtime.submit(program);

  size = {};
  program = {};
  const auto newcomer = probes.words(1 << 20);
  latch.open();
  ticket.wait();
  EXPECT_THAT(probes.runtime.download(counts), Each(3));
  EXPECT_EQ(probes.first(met), 1U);
}

TEST(DroppingABuffer, DoesNotWaitForACommandThatAnotherThreadIsSubmitting) {
  Runtime runtime({.device = Device::cpu, .sms = 1});
  auto buffer = runtime.allocate<int>(1);
  std::promise<void> submitting;
  std::promise<void> dropped;
  std::future_status seen{};
  // A submit counts tiles under the Runtime's mutex, which the park after it takes again at once.
  const auto dawdle = [&](int, int) {
    submitting.set_value();
    std::this_thread::sleep_for(20ms);
    return 1;
  };
  const auto await_drop = [&](int, Tile) { seen = dropped.get_future().wait_for(5s); };
  const auto type = runtime.add_type<int>({.name = "Await", .source = ";", .tiles = dawdle, .cpu = await_drop});

  const std::jthread dropper([&] {
    submitting.get_future().wait();
    buffer = {};
    dropped.set_value();
  });
  runtime.submit(type(0));
  runtime.park();
  EXPECT_EQ(seen, std::future_status::ready);
}

TEST_P(Queue, ATicketAndABufferOutliveTheirRuntime) {
  Ticket ticket;
  Buffer<std::uint32_t> log;
  {
    Probes probes(make_runtime());
    log = probes.runtime.allocate<std::uint32_t>(1, Memory::host);
    ticket = probes.runtime.submit(probes.append({log}), {.runs = 50});
  }
  ticket.wait();
  EXPECT_EQ(*log.data(), 50U);
}

}  // namespace
}  // namespace everkernel::test
