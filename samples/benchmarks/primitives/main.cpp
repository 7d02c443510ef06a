// Times the reduce, scan and select tasks against CUB in a CUDA graph, on random words, and compares results.
// Both sides queue the same number of calls back to back, each of which waits for the one before.
#include <everkernel/primitives.hpp>
#include <everkernel/runtime.hpp>

#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <nlohmann/json.hpp>
#include <random>
#include <stdexcept>

#include "cub_peer.hpp"
#include "support/median.hpp"

namespace {

using Words = everkernel::Span<std::uint32_t>;

constexpr std::pair<Algorithm, const char*> kAlgorithms[] = {
    {Algorithm::reduce, "reduce"}, {Algorithm::scan, "scan"}, {Algorithm::select, "select"}};

everkernel::Task make_task(Algorithm algorithm, Words items, Words output, Words found,
                           everkernel::Span<void> scratch) {
  if (algorithm == Algorithm::reduce) return everkernel::reduce(items, output.slice(0, 1), scratch);
  if (algorithm == Algorithm::scan) return everkernel::exclusive_scan(items, output, scratch);
  const everkernel::Predicate<std::uint32_t> is_odd(
      [](std::uint32_t word) { return word % 2 == 1; },
      {.name = "IsOdd", .source = "struct IsOdd { __device__ bool operator()(unsigned x) const { return x % 2; } };"});
  return everkernel::select(items, output, found, scratch, {.keep = is_odd});
}

struct Times {
  double task_us;
  double cub_us;
};

Times measure(everkernel::Runtime& runtime, Algorithm algorithm, Words items, int trials) {
  const std::size_t count = items.size();
  const int calls = static_cast<int>(std::clamp<std::size_t>((std::size_t{1} << 29) / count, 2, 128));
  const auto scratch = runtime.allocate<std::byte>(everkernel::kPrimitiveScratchBytes);
  // The last word of each is the number that a select found.
  const auto ours = runtime.allocate<std::uint32_t>(count + 1);
  const auto theirs = runtime.allocate<std::uint32_t>(count + 1);

  everkernel::Graph graph;
  for (int i = 0; i < calls; ++i)
    graph.add(make_task(algorithm, items, ours.slice(0, count), ours.slice(count), scratch));
  const everkernel::Program program = runtime.compile(graph);
  const double task_us = median_us([&] { runtime.submit(program).wait(); }, trials) / calls;
  runtime.park();

  const Problem problem{algorithm, items.data(), theirs.data(), theirs.data() + count, static_cast<int>(count)};
  const double cub_us = median_us(capture_cub(problem, calls), trials) / calls;
  if (runtime.download(ours) != runtime.download(theirs)) {
    throw std::runtime_error(fmt::format("The task and CUB disagree on {} items.", count));
  }
  return {task_us, cub_us};
}

}  // namespace

int main(int argc, char** argv) {
  std::vector<int> sizes{14, 16, 18, 20, 22, 24, 26};
  int trials = 5;
  bool json = false;
  CLI::App app("Times everkernel's reduce, scan and select against CUB's.");
  app.add_option("--sizes", sizes, "Powers of two")->delimiter(',')->check(CLI::Range(1, 30))->capture_default_str();
  app.add_option("--trials", trials, "Timings per median")->check(CLI::Range(1, 1000))->capture_default_str();
  app.add_flag("--json", json, "Print JSON");
  CLI11_PARSE(app, argc, argv);

  try {
    everkernel::Runtime runtime({.device = everkernel::Device::gpu});
    std::vector<std::uint32_t> words(std::size_t{1} << std::ranges::max(sizes));
    std::ranges::generate(words, std::mt19937(1));
    const auto items = runtime.upload(words);
    if (!json)
      fmt::print("{}\n{:6}  {:4} {:>9} {:>9} {:>8}\n", runtime.device().name, "", "size", "task, us", "CUB, us",
                 "speed-up");
    nlohmann::json results;
    for (const auto& [algorithm, name] : kAlgorithms) {
      for (const int bits : sizes) {
        const auto [task_us, cub_us] = measure(runtime, algorithm, items.slice(0, std::size_t{1} << bits), trials);
        if (!json) fmt::print("{:6}  2^{:<2} {:9.1f} {:9.1f} {:8.2f}\n", name, bits, task_us, cub_us, cub_us / task_us);
        results.push_back({{"primitive", name}, {"bits", bits}, {"us", task_us}, {"cub_us", cub_us}});
      }
    }
    if (json) fmt::print("{}\n", nlohmann::json{{"device", runtime.device().name}, {"results", results}}.dump());
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}\n", error.what());
    return 1;
  }
}
