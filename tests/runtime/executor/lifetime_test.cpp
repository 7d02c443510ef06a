// The end of handles and of processes, with work in flight.
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <thread>

#include "device/protocol/layout.hpp"
#include "tests/runtime/executor/child.hpp"
#include "tests/runtime/executor/probes.hpp"

namespace everkernel::test {
namespace {

using namespace std::chrono_literals;

class Lifetime : public OnBothExecutors {
 protected:
  /// Memory that outlives the Runtime under test, and does not keep it alive.
  static Buffer<std::uint32_t> callers_words(std::size_t count) {
    return make_runtime(1).allocate<std::uint32_t>(count, Memory::host);
  }
};
INSTANTIATE_TEST_SUITE_P(On, Lifetime, ::testing::Values(Device::cpu, Device::gpu),
                         [](const auto& info) { return info.param == Device::gpu ? "gpu" : "cpu"; });

TEST_P(Lifetime, HandlesGoInAnyOrderAndTheWorkInFlightCompletes) {
  const auto log = callers_words(1);
  std::array order{0, 1, 2, 3};
  std::uint32_t expected = 0;
  do {
    std::optional<Probes> probes(make_runtime(2));
    auto counts = probes->words(100);
    Graph graph;
    graph.add(probes->append, {log});
    graph.add(probes->visit, {counts, 2});
    Program program = probes->runtime.compile(graph);
    Ticket ticket = probes->runtime.submit(program, {.runs = 20});
    for (const int handle : order) {
      if (handle == 0) probes.reset();
      if (handle == 1) counts = {};
      if (handle == 2) program = {};
      if (handle == 3) ticket = {};
    }
    ASSERT_EQ(*log.data(), expected += 20);
  } while (std::ranges::next_permutation(order).found);
}

TEST_P(Lifetime, TheLastHandleEndsARepeatThatNobodyWillAndRunsWhatFollows) {
  const auto words = callers_words(3);
  const Span<std::uint32_t> never = words.slice(0, 1);
  {
    Probes probes(make_runtime(2));
    probes.runtime.submit(probes.append({words.slice(1, 1)}), {.until = never});
    probes.runtime.submit(probes.append({words.slice(2, 1)}), {.until = never, .runs = 30});
  }
  EXPECT_GT(words.data()[1], 1U);
  EXPECT_EQ(words.data()[2], 30U);
}

TEST_P(Lifetime, NoCallWaitsForTasksThatHoldEverySm) {
  in_a_new_process([] {
    const auto words = callers_words(2 + detail::kMaxSms);
    const auto entered = words.data(), released = words.data() + 1;
    RuntimeOptions impatient = options();
    impatient.deadline = 100ms;
    {
      Probes probes{Runtime(impatient)};
      Runtime& runtime = probes.runtime;
      const auto buffer = probes.words(4);
      Graph graph;
      for (int sm = 0; sm < runtime.device().sms; ++sm)
        graph.add(probes.meet, {entered, released, words.slice(2 + sm, 1)});
      const Ticket ticket = runtime.submit(runtime.compile(graph));
      while (std::atomic_ref(*entered).load() == 0) std::this_thread::yield();

      EXPECT_EQ(probes.words(std::size_t{64} << 20).size(), std::size_t{64} << 20);
      EXPECT_THAT([&] { ticket.wait(); }, refuses<Timeout>("nothing but the end of the process can stop it"));
      EXPECT_THAT([&] { runtime.park(); }, refuses<Timeout>("(Meet) is still running"));
      EXPECT_THROW(runtime.download(buffer), Timeout);
      EXPECT_THROW(runtime.submit(probes.append({buffer})), Timeout);
      EXPECT_EQ(runtime.allocate<std::uint32_t>(4, Memory::host).size(), 4U);
      try {
        probes.words(3);
      } catch (const Timeout& error) {
        EXPECT_TRUE(on_gpu()) << error.what();  // The driver may need an SM to zero it.
      }
    }
    // The tasks give up after five seconds and then add nothing, so all of the above came while they ran.
    std::atomic_ref(*released).store(1);
    const std::atomic_ref met(words.data()[2]);
    for (int look = 0; look < 2000 && met.load() == 0; ++look) std::this_thread::sleep_for(1ms);
    EXPECT_EQ(met.load(), 1U);
    std::exit(HasFailure() ? 1 : 0);
  });
}

TEST_P(Lifetime, AProcessExitsInTheMiddleOfACommand) {
  in_a_new_process([] {
    Probes probes(make_runtime());
    const auto log = probes.words(1);
    probes.runtime.submit(probes.append({log}), {.runs = 1'000'000});
    std::exit(0);
  });
}

TEST_P(Lifetime, AStaticRuntimeThatIsOlderThanTheDriverGoesCleanlyAtExit) {
  in_a_new_process([] {
    static std::optional<Probes> probes;
    static Buffer<std::uint32_t> log;
    probes.emplace(make_runtime());
    log = probes->words(1);
    probes->runtime.submit(probes->append({log}), {.runs = 2000});
  });
}

TEST_P(Lifetime, AForkedChildIsRefusedAndLeavesItsParentsRuntimeAlone) {
  std::optional<Probes> probes(make_runtime());
  auto met = probes->words(1);
  // A sanitizer's allocator stays locked in the child if a thread was in it, as one is that has just started.
  probes->runtime.submit(probes->append({probes->words(1)})).wait();
  probes->runtime.park();
  std::optional<Latch> latch(*probes);
  Ticket ticket = probes->runtime.submit(latch->task(met));
  latch->await_entry();

  const pid_t child = fork();
  if (child == 0) {
    alarm(20);
    Runtime& runtime = probes->runtime;
    const std::vector<std::function<void()>> uses{[&] { ticket.wait(); },
                                                  [&] { static_cast<void>(ticket.ready()); },
                                                  [&] { runtime.submit(probes->append({met})); },
                                                  [&] { runtime.compile(Graph()); },
                                                  [&] { runtime.download(met); },
                                                  [&] { probes->words(1); },
                                                  [&] { runtime.park(); }};
    const bool refused = std::ranges::all_of(uses, [](const std::function<void()>& use) {
      return ::testing::Matches(refuses<DeviceError>("made before a fork"))(use);
    });
    // The Latch would write to pinned memory, which a child lacks.
    met = {}, ticket = {}, probes.reset();
    _exit(refused ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  latch->open();
  ticket.wait();
  EXPECT_EQ(probes->first(met), 1U);
}

}  // namespace
}  // namespace everkernel::test
