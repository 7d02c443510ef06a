// What a Runtime records, as its timeline and its summary tell it.
#include <nlohmann/json.hpp>

#include <cmath>
#include <map>
#include <thread>

#include "tests/runtime/executor/probes.hpp"

namespace everkernel::test {
namespace {

using namespace std::chrono_literals;
using ::testing::AllOf;
using ::testing::Field;
using ::testing::HasSubstr;
using ::testing::UnorderedElementsAre;

struct Event {
  std::string track;
  std::string name;
  std::int64_t begin;
  std::int64_t end;
  int run;
  int task;
};

std::vector<Event> events_of(const Trace& trace, const std::string& category) {
  const auto json = nlohmann::json::parse(trace.json());
  const auto ns = [](double us) { return std::llround(1000 * us); };
  std::map<int, std::string> tracks;
  std::vector<Event> events;
  for (const auto& event : json["traceEvents"]) {
    if (event["name"] == "thread_name") tracks[event["tid"]] = event["args"]["name"];
    if (event.value("cat", "") != category) continue;
    events.push_back({tracks.at(event["tid"]), event["name"], ns(event["ts"]), ns(event["ts"]) + ns(event["dur"]),
                      event["args"]["run"], event["args"]["task"]});
  }
  return events;
}

Runtime tracing(RuntimeOptions options, int tasks) {
  options.trace_tasks = tasks;
  options.idle_time = options.longest_stay = 60s;
  return Runtime(options);
}

auto counted(const std::string& type, std::uint64_t tasks) {
  return AllOf(Field(&TaskTimes::type, type), Field(&TaskTimes::tasks, tasks));
}

EVERKERNEL_SUITE(Tracing);

TEST_P(Tracing, ShowsWhichSmRanAndWhichWaited) {
  Probes probes(tracing(options(2), 16));
  const auto met = probes.words(1);
  const auto counts = probes.words(2);
  Latch latch(probes);
  Graph graph;
  graph.add(probes.visit, {counts, 2, met});
  graph.add(latch.task(met));
  graph.add(probes.visit, {counts, 2, met});
  probes.runtime.submit(probes.runtime.compile(graph));
  latch.await_entry();
  std::this_thread::sleep_for(20ms);
  latch.open();
  const Trace trace = probes.runtime.take_trace();

  std::map<std::pair<std::string, int>, Event> running;
  for (const Event& event : events_of(trace, "running")) running[{event.track, event.task}] = event;
  ASSERT_EQ(running.size(), 5U);
  const Event held = running.at({"SM 000", 1});
  EXPECT_EQ(held.name, "Meet");
  // The GPU's clock is not the host's, and its SMs' are put together to within a step of its timer.
  constexpr std::int64_t kStep = 1500;
  EXPECT_GT(held.end - held.begin, 19'000'000);
  EXPECT_GT(running.at({"SM 001", 2}).begin, held.end - kStep);
  EXPECT_THAT(events_of(trace, "waiting"),
              ::testing::Contains(AllOf(Field(&Event::track, "SM 001"), Field(&Event::task, 2),
                                        Field(&Event::begin, running.at({"SM 001", 0}).end),
                                        Field(&Event::end, running.at({"SM 001", 2}).begin))));
  EXPECT_THAT(trace.times(), UnorderedElementsAre(counted("Meet", 1), counted("Visit", 2)));
}

TEST_P(Tracing, KeepsTheLastWholeRunsAcrossLaunchesAndThenForgetsThem) {
  Probes probes(tracing(options(2), 9));
  const auto log = probes.words(1);
  const auto counts = probes.words(100);
  Graph graph;
  graph.add(probes.visit, {counts, 2, log});
  graph.add(probes.mix(Scope::streaming), {.tiles = 2});
  const Program program = probes.runtime.compile(graph);
  for (int i = 0; i < 15; ++i) {
    probes.runtime.submit(program, {.runs = 2});
    probes.runtime.park();
  }
  probes.runtime.submit(probes.append({log}));
  EXPECT_THAT(probes.runtime.take_trace().times(),
              UnorderedElementsAre(counted("Visit", 4), counted("StreamingMix", 4), counted("Append", 1)));

  const Trace empty = probes.runtime.take_trace();
  EXPECT_THAT(events_of(empty, "running"), ::testing::IsEmpty());
  EXPECT_THAT(empty.summary(1e9), HasSubstr("trace_tasks"));
}

struct ReadArguments {
  Constant<std::uint8_t> data;
};

constexpr const char* kRead = R"(
template <char> struct Read {
  struct Arguments { everkernel::Constant<std::uint8_t> data; };
  static __device__ void load(const Arguments& a, everkernel::LoadingTile& tile) {
    tile.copy(a.data.data() + tile.share(a.data.size()).begin, a.data.size() / tile.count);
    tile.commit();
  }
  static __device__ void run(const Arguments&, everkernel::StreamingTile& tile) { tile.release(tile.acquire()); }
};)";

TEST_P(Tracing, CountsStreamedBytesAndKeepsNamesAsText) {
  Runtime runtime = tracing(options(2), 16);
  const auto read = runtime.add_type<ReadArguments>({.name = "Read",
                                                     .source = kRead,
                                                     .scope = Scope::streaming,
                                                     .parameters = {R"('"')"},
                                                     .cpu = [](const ReadArguments&, Tile) {}});
  const auto data = runtime.allocate<std::uint8_t>(8192);
  runtime.submit(read({data}), {.runs = 3});
  const Trace trace = runtime.take_trace();

  const std::string name = R"(Read<'"'>)";
  EXPECT_THAT(trace.times(), UnorderedElementsAre(AllOf(counted(name, 3), Field(&TaskTimes::bytes, 3 * 8192))));
  EXPECT_EQ(events_of(trace, "running").at(0).name, name);
  EXPECT_EQ(events_of(trace, "loading").size(), on_gpu() ? 6U : 0U);
  EXPECT_THAT(trace.summary(1e8), HasSubstr(" 81.92 "));
  EXPECT_THAT([&] { static_cast<void>(trace.summary(NAN)); }, refuses<InvalidArgument>("bytes per second"));
}

TEST(TraceOptions, MustAskForATraceOfASizeThatIsAllowed) {
  EXPECT_THAT([] { Runtime({.device = Device::cpu}).take_trace(); }, refuses<InvalidArgument>("trace_tasks"));
  for (const int tasks : {-1, (1 << 20) + 1}) {
    EXPECT_THAT([&] { tracing({.device = Device::cpu}, tasks); }, refuses<InvalidArgument>("from 0 to 1048576"));
  }
}

TEST(TracingKernel, CompilesWithoutSpills) {
  const Probes probes(tracing({.device = Device::cpu, .sms = 2, .check_architecture = 90}, 1));
  EXPECT_GT(probes.runtime.kernel_report().registers, 0);
  EXPECT_EQ(probes.runtime.kernel_report().spill_bytes, 0);
  EXPECT_EQ(probes.runtime.kernel_report().stack_bytes, 0);
}

}  // namespace
}  // namespace everkernel::test
