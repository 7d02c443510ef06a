// Times an empty task from submit to completion, as the host sees it, with the kernel resident and with it parked.
#include <everkernel/runtime.hpp>

#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <chrono>
#include <nlohmann/json.hpp>
#include <random>

#include "support/median.hpp"

namespace {

struct Nothing {
  std::uint32_t tiles;
};

constexpr const char* kSource = R"(
struct Empty {
  struct Arguments { unsigned tiles; };
  static __device__ void run(const Arguments&, const everkernel::Tile&) {}
};)";

everkernel::TaskType<Nothing> empty_type(everkernel::Scope scope) {
  everkernel::TypeDefinition<Nothing> definition{
      .name = "Empty", .source = kSource, .scope = scope, .cpu = [](const Nothing&, everkernel::Tile) {}};
  if (scope != everkernel::Scope::grid)
    definition.tiles = [](const Nothing& arguments, int) { return arguments.tiles; };
  return everkernel::TaskType<Nothing>(definition);
}

enum class Pace : std::uint8_t { at_once, after_a_pause, parked };

struct Timing {
  const char* name;
  double us;
  double p99_us;
};

template <class Command>
Timing measure(everkernel::Runtime& runtime, const char* name, const Command& command, Pace pace = Pace::at_once) {
  std::minstd_rand random;
  std::vector<double> times(pace == Pace::parked ? 1000 : 20000);
  for (double& time : times) {
    if (pace == Pace::parked) runtime.park();
    // A pause of 2 to 12 us meets the kernel's poll in any phase.
    const auto pause = std::chrono::nanoseconds(pace == Pace::after_a_pause ? 2000 + random() % 10000 : 0);
    for (const auto until = std::chrono::steady_clock::now() + pause; std::chrono::steady_clock::now() < until;) {
    }
    time = time_us([&] { runtime.submit(command).wait(); });
  }
  return {name, percentile(times, 50), percentile(times, 99)};
}

/// Ten tasks, each waiting for the one before, whose types take turns.
everkernel::Program chain(everkernel::Runtime& runtime, const everkernel::Task& even, const everkernel::Task& odd) {
  everkernel::Graph graph;
  everkernel::TaskId last = graph.add(even);
  for (int i = 1; i < 10; ++i) last = graph.add(i % 2 == 0 ? even : odd).after(last);
  return runtime.compile(graph);
}

}  // namespace

int main(int argc, char** argv) try {
  bool json = false;
  CLI::App app("Times an empty task from submit to completion.");
  app.add_flag("--json", json, "Print JSON");
  CLI11_PARSE(app, argc, argv);

  using everkernel::Scope;
  everkernel::Runtime runtime;
  const auto sms = static_cast<std::uint32_t>(runtime.device().sms);
  const auto block = empty_type(Scope::block);
  const std::vector<everkernel::Task> tasks{block({1}), block({sms}), empty_type(Scope::streaming)({1}),
                                            empty_type(Scope::grid)({}), empty_type(Scope::block)({sms})};
  runtime.prepare(tasks);

  const std::vector<Timing> timings{
      measure(runtime, "block task, one tile", tasks[0]),
      measure(runtime, "block task, one tile, after a pause", tasks[0], Pace::after_a_pause),
      measure(runtime, "block task, a tile on each SM", tasks[1]),
      measure(runtime, "streaming task, one tile", tasks[2]),
      measure(runtime, "grid task", tasks[3]),
      measure(runtime, "chain of ten, one type", chain(runtime, tasks[1], tasks[1])),
      measure(runtime, "chain of ten, two types", chain(runtime, tasks[1], tasks[4])),
      measure(runtime, "block task, one tile, when parked", tasks[0], Pace::parked)};
  if (json) {
    nlohmann::json results;
    for (const auto& [name, us, p99_us] : timings) results.push_back({{"name", name}, {"us", us}, {"p99_us", p99_us}});
    fmt::print("{}\n", nlohmann::json{{"device", runtime.device().name}, {"results", results}}.dump());
    return 0;
  }
  fmt::print("{}, {} SMs\n{:<36}{:>8}{:>8}\n", runtime.device().name, sms, "microseconds", "median", "p99");
  for (const auto& [name, us, p99_us] : timings) fmt::print("{:<36}{:>8.2f}{:>8.2f}\n", name, us, p99_us);
  fmt::print("{:<36}{:>8.2f}\n", "what waking adds", timings.back().us - timings.front().us);
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "latency: {}\n", error.what());
  return 1;
}
