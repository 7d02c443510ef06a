// Deadlines and broken contracts: each gives an error that says where, and the Runtime goes on.
#include <atomic>
#include <latch>
#include <thread>

#include "tests/runtime/executor/probes.hpp"

namespace everkernel::test {
namespace {

using namespace std::chrono_literals;
using ::testing::AllOf;
using ::testing::Each;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

/// A Runtime with a short deadline, and a Program that has run before anything fails.
class Scene {
 public:
  explicit Scene(RuntimeOptions options) : probes(impatient(std::move(options))) {
    Graph graph;
    graph.add(probes.append, {runs_});
    graph.add(probes.mix(Scope::streaming), {.tiles = 2});
    graph.add(probes.mix(Scope::grid), {});
    graph.add(probes.visit, {counts_, 3, runs_});
    bystander_ = probes.runtime.compile(graph);
    probes.runtime.submit(bystander_).wait();
  }

  /// Submits `graph` and a command behind it. Both must fail with the same error, and the second must never run.
  template <class Exception>
  void expect_failure(const Graph& graph, const ::testing::Matcher<std::string>& message) {
    program = probes.runtime.compile(graph);
    const Ticket before = probes.runtime.submit(bystander_);
    before.wait();
    const Ticket failing = probes.runtime.submit(program);
    const Ticket behind = probes.runtime.submit(bystander_);
    EXPECT_THAT([&] { failing.wait(); }, ThrowsMessage<Exception>(message));
    EXPECT_THAT([&] { behind.wait(); }, ThrowsMessage<Exception>(message));
    latch.open();

    probes.runtime.submit(bystander_).wait();
    EXPECT_THAT(probes.runtime.download(counts_), ::testing::ElementsAre(9, 6, 3, 0));
    EXPECT_TRUE(before.ready());
    EXPECT_THROW(static_cast<void>(behind.ready()), Exception);
  }

  Probes probes;
  Latch latch{probes};
  Buffer<std::uint32_t> met = probes.words(1);
  Buffer<std::uint8_t> bytes = probes.runtime.allocate<std::uint8_t>(2 * kStageBytes);
  Program program;

 private:
  static Runtime impatient(RuntimeOptions options) {
    options.deadline = options.device == Device::gpu ? 100ms : 400ms;
    return Runtime(options);
  }

  Buffer<std::uint32_t> runs_ = probes.words(1);
  Buffer<std::uint32_t> counts_ = probes.words(4);
  Program bystander_;
};

EVERKERNEL_SUITE(Failure);

TEST_P(Failure, ASlowTileTimesOutThoseThatWaitForIt) {
  Scene scene(options(2));
  const auto counts = scene.probes.words(2);
  Graph graph;
  graph.add(scene.latch.task(scene.met));
  graph.add(scene.probes.visit, {counts, 2, scene.met});
  scene.expect_failure<Timeout>(graph, AllOf(HasSubstr("On SM 0, task 0 (Meet) is still running."),
                                             HasSubstr("On SM 1, task 1 (Visit) waited for task 0 (Meet)."),
                                             HasSubstr("RuntimeOptions::deadline")));
  EXPECT_EQ(scene.probes.first(scene.met), 1U);
  EXPECT_THAT(scene.probes.runtime.download(counts), Each(0));

  scene.probes.runtime.submit(scene.program).wait();
  EXPECT_THAT(scene.probes.runtime.download(counts), Each(2));
}

TEST_P(Failure, NoSmEntersAGridTaskBehindASlowTile) {
  Scene scene(options());
  Graph graph;
  graph.add(scene.latch.task(scene.met));
  graph.add(scene.probes.mix(Scope::grid), {.bytes = scene.bytes, .salt = 1});
  scene.expect_failure<Timeout>(graph, AllOf(HasSubstr("On SM 0, task 0 (Meet) is still running."),
                                             HasSubstr("On SM 1, task 1 (Mix) waited for the other SMs to enter")));
  EXPECT_THAT(scene.probes.runtime.download(scene.bytes), Each(0));
}

TEST_P(Failure, TheHostTimesOutASlowTileThatNoSmWaitsFor) {
  Scene scene(options(1));
  Graph graph;
  graph.add(scene.latch.task(scene.met));
  scene.expect_failure<Timeout>(graph, HasSubstr("On SM 0, task 0 (Meet) is still running."));
}

TEST_P(Failure, NothingIsQueuedWhileATimedOutTaskStillRuns) {
  Scene scene(options(2));
  Runtime& runtime = scene.probes.runtime;
  const Task task = scene.latch.task(scene.met);
  EXPECT_THROW(runtime.submit(task).wait(), Timeout);
  EXPECT_THAT([&] { runtime.submit(task); }, refuses<Timeout>("still running"));
  scene.latch.open();
  runtime.submit(task).wait();
  EXPECT_EQ(scene.probes.first(scene.met), 2U);
}

TEST_P(Failure, ADownloadThrowsWhatNoTicketHas) {
  Scene scene(options(2));
  scene.probes.runtime.submit(scene.probes.misbehave({.data = scene.bytes, .commits = 1, .acquires = 1, .bytes = 1}));
  EXPECT_THAT([&] { scene.probes.first(scene.met); }, refuses<DeviceError>("task 0 (Misbehave)"));
  EXPECT_EQ(scene.probes.first(scene.met), 0U);
}

TEST_P(Failure, WaitingForTheHostIsNoReasonToTimeOut) {
  RuntimeOptions patient = options(2);
  patient.idle_time = patient.longest_stay = 60s;
  Scene scene(patient);
  std::this_thread::sleep_for(on_gpu() ? 250ms : 600ms);
  scene.probes.runtime.submit(scene.probes.append({scene.met})).wait();
  EXPECT_EQ(scene.probes.runtime.statistics().launches, 1U);
}

TEST(CpuFailure, AnExceptionNamesItsTaskAndKeepsItsText) {
  Scene scene({.device = Device::cpu, .sms = 2});
  Graph graph;
  graph.add(scene.probes.append, {scene.met});
  graph.add(scene.probes.misbehave, {});
  scene.expect_failure<DeviceError>(graph, HasSubstr("On SM 1, task 1 (Misbehave) threw: a reason of its own"));
}

TEST(CpuFailure, ALateExceptionDoesNotExplainTheNextFailure) {
  Scene scene({.device = Device::cpu, .sms = 2});
  Runtime& runtime = scene.probes.runtime;
  std::latch both(2);
  std::atomic<bool> explained = false;
  const auto late = runtime.add_type<AppendArguments>({.name = "Late", .source = ";", .cpu = [&](auto&, Tile tile) {
                                                         both.arrive_and_wait();
                                                         if (tile.index == 1) explained.wait(false);
                                                         throw std::runtime_error("late");
                                                       }});
  EXPECT_THROW(runtime.submit(late({})).wait(), DeviceError);
  explained = true;
  explained.notify_all();
  EXPECT_THROW(runtime.submit(scene.latch.task(scene.met)).wait(), Timeout);
}

/// Only the GPU has a ring.
template <class Exception>
void expect_ring_fault(MisbehaveArguments arguments, const char* complaint) {
  if (!has_gpu()) GTEST_SKIP() << "There is no GPU.";
  Scene scene({.device = Device::gpu, .sms = 2});
  arguments.data = scene.bytes;
  Graph graph;
  graph.add(scene.probes.misbehave, arguments);
  // A grid task keeps the loader from offering the stages of the next command.
  graph.add(scene.probes.mix(Scope::grid), {});
  scene.expect_failure<Exception>(graph, HasSubstr(std::string("On SM 0, task 0 (Misbehave) ") + complaint));
}

TEST(RingFailure, RunWaitsForMoreStagesThanWereLoaded) {
  expect_ring_fault<Timeout>({.commits = 1, .acquires = 2, .bytes = 16}, "waited for a stage that `load` did not");
}

TEST(RingFailure, RunLeavesAStageUnread) {
  expect_ring_fault<DeviceError>({.commits = 2, .acquires = 1, .bytes = 16}, "acquired fewer stages");
}

TEST(GpuFailure, OneStuckThreadIsNotBlamedOnTheNextTask) {
  if (!has_gpu()) GTEST_SKIP() << "There is no GPU.";
  Scene scene({.device = Device::gpu, .sms = 2});
  Graph graph;
  for (const std::uint32_t stuck : {1, 0, 0, 0, 0}) graph.add(scene.probes.misbehave, {.stuck_threads = stuck});
  scene.expect_failure<Timeout>(graph, HasSubstr("On SM 0, task 0 (Misbehave) waited in `wait_until`"));
}

TEST(RingFailure, AGridTaskInTheNextCommandFailsWithIt) {
  if (!has_gpu()) GTEST_SKIP() << "There is no GPU.";
  Scene scene({.device = Device::gpu, .sms = 2});
  Runtime& runtime = scene.probes.runtime;
  const Task faulty = scene.probes.misbehave({.data = scene.bytes, .commits = 2, .acquires = 1, .bytes = 16});
  const Task together = scene.probes.mix(Scope::grid)({});
  for (int attempt = 0; attempt < 5; ++attempt) {
    // The first command keeps the kernel busy until the other two are queued.
    runtime.submit(together, {.runs = 1000});
    const Ticket first = runtime.submit(faulty);
    const Ticket second = runtime.submit(together);
    EXPECT_THAT([&] { first.wait(); }, refuses<DeviceError>("acquired fewer stages"));
    EXPECT_THROW(second.wait(), DeviceError);
    EXPECT_NO_THROW(runtime.submit(together).wait());
  }
}

TEST(RingFailure, RunLeavesMoreThanTheRingHoldsUnread) {
  expect_ring_fault<Timeout>({.commits = 40, .acquires = 1, .bytes = 16}, "waited to load a stage");
}

TEST(RingFailure, ACopyIsMisalignedOrTooLong) {
  expect_ring_fault<DeviceError>({.commits = 1, .acquires = 1, .offset = 8, .bytes = 16}, "asked for a copy");
  expect_ring_fault<DeviceError>({.commits = 1, .acquires = 1, .bytes = 24}, "asked for a copy");
  expect_ring_fault<DeviceError>({.commits = 1, .acquires = 1, .bytes = kStageBytes + 16}, "asked for a copy");
}

}  // namespace
}  // namespace everkernel::test
