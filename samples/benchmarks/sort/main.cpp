// Times the sort task against cub::DeviceRadixSort in a CUDA graph, on 32-bit keys and pairs, and compares results.
// Both sides queue the same number of sorts back to back, and the host's clock times them.
#include <everkernel/runtime.hpp>
#include <everkernel/sort.hpp>

#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <nlohmann/json.hpp>
#include <stdexcept>

#include "cub_peer.hpp"
#include "support/median.hpp"

namespace {

using Words = everkernel::Buffer<std::uint32_t>;

constexpr std::pair<Distribution, const char*> kOtherDistributions[] = {
    {Distribution::equal, "all equal"},       {Distribution::sorted, "sorted"},
    {Distribution::reversed, "reversed"},     {Distribution::low_entropy, "low entropy"},
    {Distribution::few_values, "few values"}, {Distribution::skewed, "skewed"}};

class Contest {
 public:
  struct Times {
    double task_us;
    double cub_us;
  };

  Contest(everkernel::Runtime runtime, std::size_t most, int trials)
      : runtime_(std::move(runtime)),
        scratch_(runtime_.allocate<std::byte>(everkernel::sort_scratch_bytes<std::uint32_t, std::uint32_t>(most))),
        trials_(trials) {
    for (Words* words : {&keys_, &values_, &our_keys_, &our_values_, &cub_keys_, &cub_values_}) {
      *words = runtime_.allocate<std::uint32_t>(most);
    }
    runtime_.prepare(std::vector{task(most, false), task(most, true)});
    generate(values_.data(), most, Distribution::random, 2);
  }

  // CUB is timed only on random keys; on the others it just gives the right answer.
  Times run(std::size_t count, bool pairs, Distribution distribution) {
    const int sorts = static_cast<int>(std::clamp<std::size_t>((std::size_t{1} << 27) / count, 2, 32));
    generate(keys_.data(), count, distribution, 1);
    const auto cub = capture_cub({keys_.data(), pairs ? values_.data() : nullptr, cub_keys_.data(), cub_values_.data(),
                                  static_cast<std::uint32_t>(count)},
                                 sorts);
    cub();

    everkernel::Graph graph;
    for (int i = 0; i < sorts; ++i) graph.add(task(count, pairs));
    const everkernel::Program program = runtime_.compile(graph);
    const auto ours = [&] { runtime_.submit(program).wait(); };
    ours();
    runtime_.park();

    if (!are_equal(our_keys_.data(), cub_keys_.data(), count) ||
        (pairs && !are_equal(our_values_.data(), cub_values_.data(), count))) {
      throw std::runtime_error(fmt::format("The task and CUB disagree on {} items.", count));
    }
    const double task_us = median_us(ours, trials_) / sorts;
    runtime_.park();
    return {task_us, distribution == Distribution::random ? median_us(cub, trials_) / sorts : 0};
  }

 private:
  [[nodiscard]] everkernel::Task task(std::size_t count, bool pairs) const {
    const auto first = [&](const Words& words) { return words.slice(0, count); };
    if (!pairs) return everkernel::sort_keys(first(keys_), first(our_keys_), scratch_);
    return everkernel::sort_pairs(first(keys_), first(values_), first(our_keys_), first(our_values_), scratch_);
  }

  everkernel::Runtime runtime_;
  everkernel::Buffer<std::byte> scratch_;
  Words keys_, values_, our_keys_, our_values_, cub_keys_, cub_values_;
  int trials_;
};

nlohmann::json measure(Contest& contest, int bits, bool pairs, bool print) {
  const std::size_t count = std::size_t{1} << bits;
  const auto [task_us, cub_us] = contest.run(count, pairs, Distribution::random);
  std::pair<double, const char*> slowest{0, ""};
  for (const auto& [distribution, name] : kOtherDistributions) {
    slowest = std::max(slowest, {contest.run(count, pairs, distribution).task_us, name});
  }
  if (print) {
    fmt::print("{:5}  2^{:<2} {:9.1f} {:9.1f} {:8.2f}   {:.2f} ({})\n", pairs ? "pairs" : "keys", bits, task_us, cub_us,
               cub_us / task_us, slowest.first / task_us, slowest.second);
  }
  return {{"bits", bits}, {"pairs", pairs}, {"us", task_us}, {"cub_us", cub_us}, {"slowest_us", slowest.first}};
}

}  // namespace

int main(int argc, char** argv) {
  std::vector<int> sizes{14, 16, 17, 18, 20, 22, 24, 26, 28};
  int trials = 5;
  bool json = false;
  CLI::App app("Times everkernel's sort against cub::DeviceRadixSort.");
  app.add_option("--sizes", sizes, "Powers of two")->delimiter(',')->check(CLI::Range(1, 30))->capture_default_str();
  app.add_option("--trials", trials, "Timings per median")->check(CLI::Range(1, 1000))->capture_default_str();
  app.add_flag("--json", json, "Print JSON");
  CLI11_PARSE(app, argc, argv);

  try {
    const everkernel::Runtime runtime({.device = everkernel::Device::gpu});
    Contest contest(runtime, std::size_t{1} << std::ranges::max(sizes), trials);
    if (!json) {
      fmt::print("{}\n{:5}  {:4} {:>9} {:>9} {:>8}   slowest other distribution / random\n", runtime.device().name, "",
                 "size", "task, us", "CUB, us", "speed-up");
    }
    nlohmann::json results;
    for (const bool pairs : {false, true}) {
      for (const int bits : sizes) results.push_back(measure(contest, bits, pairs, !json));
    }
    if (json) fmt::print("{}\n", nlohmann::json{{"device", runtime.device().name}, {"results", results}}.dump());
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}\n", error.what());
    return 1;
  }
}
