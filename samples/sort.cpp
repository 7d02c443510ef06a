// Sorts random 32-bit keys, several times back to back in one submit, and checks the result.
#include <everkernel/runtime.hpp>
#include <everkernel/sort.hpp>

#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <chrono>
#include <nlohmann/json.hpp>
#include <numeric>
#include <random>

#include "support/names.hpp"

namespace {

struct Result {
  bool sorted;
  double median_us;
};

// After one run to warm up: up to 15 runs, or as many as begin within a second.
double median_us(everkernel::Runtime& runtime, const everkernel::Program& program) {
  runtime.submit(program).wait();
  std::vector<double> times;
  while (times.size() < 15 && std::accumulate(times.begin(), times.end(), 0.0) < 1e6) {
    const auto start = std::chrono::steady_clock::now();
    runtime.submit(program).wait();
    times.push_back(std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count());
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

// The same for any order of the same keys.
std::uint64_t checksum(const std::vector<std::uint32_t>& keys) {
  return std::accumulate(keys.begin(), keys.end(), std::uint64_t{0},
                         [](std::uint64_t sum, std::uint64_t key) { return sum + key * (key + 1); });
}

Result sort_random_keys(everkernel::Runtime& runtime, std::size_t count) {
  const auto keys = runtime.allocate<std::uint32_t>(count);
  const auto sorted = runtime.allocate<std::uint32_t>(count);
  const auto scratch = runtime.allocate<std::byte>(everkernel::sort_scratch_bytes<std::uint32_t>(count));
  std::vector<std::uint32_t> on_host(count);
  std::ranges::generate(on_host, std::mt19937(1));
  runtime.upload(keys, on_host);
  const std::uint64_t checksum_before = checksum(on_host);

  // The keys stay as they are, so every sort starts from random order.
  const int sorts = runtime.device().kind == everkernel::Device::gpu ? 16 : 2;
  everkernel::Graph graph;
  for (int i = 0; i < sorts; ++i) graph.add(everkernel::sort_keys(keys, sorted, scratch));
  const double time = median_us(runtime, runtime.compile(graph)) / sorts;

  runtime.copy({on_host.data(), sorted.bytes()}, sorted);
  return {std::ranges::is_sorted(on_host) && checksum(on_host) == checksum_before, time};
}

}  // namespace

int main(int argc, char** argv) {
  std::size_t count = std::size_t{1} << 18;
  std::string device = "auto";
  int check_architecture = 0;
  bool json = false;
  CLI::App app("Sorts random 32-bit keys, several times back to back.");
  app.add_option("--count", count, "How many keys")
      ->check(CLI::Range(std::int64_t{0}, std::int64_t{1} << 40))
      ->capture_default_str();
  app.add_option("--device", device, "Where to run")->check(CLI::IsMember(kDevices))->capture_default_str();
  app.add_option("--check-architecture", check_architecture, "On the CPU, also compile the kernel: 90 for sm_90a")
      ->check(CLI::Range(80, 200));
  app.add_flag("--json", json, "Print one JSON object");
  CLI11_PARSE(app, argc, argv);

  try {
    using everkernel::Device;
    everkernel::Runtime runtime({.device = kDevices.at(device), .check_architecture = check_architecture});
    const Result result = sort_random_keys(runtime, count);
    if (json) {
      const nlohmann::json report{{"device", runtime.device().kind == Device::gpu ? "gpu" : "cpu"},
                                  {"device_name", runtime.device().name},
                                  {"count", count},
                                  {"sorted", result.sorted},
                                  {"median_us", result.median_us}};
      fmt::print("{}\n", report.dump());
    } else {
      fmt::print("{}: {} keys {}, {:.1f} us per sort\n", runtime.device().name, count,
                 result.sorted ? "in order" : "NOT in order", result.median_us);
    }
    return result.sorted ? 0 : 1;
  } catch (const std::bad_alloc&) {
    fmt::print(stderr, "The host has too little memory for {} items. Try a smaller --count.\n", count);
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}\n", error.what());
  }
  return 1;
}
