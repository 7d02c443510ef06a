// Submits commands with random pauses around the moment at which the kernel parks, and checks that each ran once.
#include <everkernel/runtime.hpp>

#include <fmt/core.h>
#include <CLI/CLI.hpp>

#include <algorithm>
#include <array>
#include <chrono>
#include <random>

#include "benchmarks/parking.cuh"

namespace {

using Clock = std::chrono::steady_clock;

constexpr const char* kSource =
#include "benchmarks/parking.cuh.txt"
    ;

/// Returns whether all was well.
bool run(std::uint32_t submits, std::chrono::microseconds idle_time) {
  everkernel::Runtime runtime({.idle_time = idle_time});
  const auto sms = static_cast<std::uint32_t>(runtime.device().sms);
  const auto mark = runtime.add_type<MarkArguments>({.name = "Mark",
                                                     .source = kSource,
                                                     .tiles = [](const MarkArguments& a, int) { return a.tiles; },
                                                     .cpu = mark_last_tile});
  const auto runs = runtime.allocate<std::uint32_t>(submits);
  const auto order = runtime.allocate<std::uint32_t>(2);
  MarkArguments arguments{runs, order, 0, sms};
  everkernel::Graph graph;
  const everkernel::TaskId task = graph.add(mark, arguments);
  const everkernel::Program program = runtime.compile(graph);

  std::minstd_rand random;
  const auto began = Clock::now();
  for (; arguments.number < submits; ++arguments.number) {
    // A lone tile, a task for all SMs and a Program each take their own way through the kernel.
    const auto way = random() % 3;
    arguments.tiles = way == 0 ? 1 : sms;
    const everkernel::Ticket ticket = way == 2
                                          ? runtime.submit(program, std::array{everkernel::Change(task, arguments)}, {})
                                          : runtime.submit(mark(arguments));
    if (random() % 4 != 0) ticket.wait();
    const auto pause = std::chrono::nanoseconds(random() % (2000 * idle_time.count()));
    for (const auto until = Clock::now() + pause; Clock::now() < until;) {
    }
  }

  const std::vector<std::uint32_t> counts = runtime.download(runs);
  const auto lost = std::ranges::count(counts, 0U);
  const auto repeated = std::ranges::count_if(counts, [](std::uint32_t count) { return count > 1; });
  const std::uint32_t out_of_order = runtime.download(order)[1];
  fmt::print("{}, {} SMs with {} blocks each, idle time {} us\n", runtime.device().name, sms,
             runtime.kernel_report().blocks_per_sm, idle_time.count());
  fmt::print("{} submits and {} launches in {:.1f} s: {} lost, {} run twice, {} out of order\n", submits,
             runtime.statistics().launches, std::chrono::duration<double>(Clock::now() - began).count(), lost, repeated,
             out_of_order);
  return lost == 0 && repeated == 0 && out_of_order == 0;
}

}  // namespace

int main(int argc, char** argv) try {
  CLI::App app("Races submits against the kernel's parking.");
  std::uint32_t submits = 1'000'000;
  int idle_us = 10;
  app.option_defaults()->always_capture_default();
  app.add_option("--submits", submits)->check(CLI::Range(1, 1'000'000'000));
  app.add_option("--idle-us", idle_us, "The idle time. Pauses last up to twice as long")
      ->check(CLI::Range(1, 1'000'000));
  CLI11_PARSE(app, argc, argv);
  return run(submits, std::chrono::microseconds(idle_us)) ? 0 : 1;
} catch (const std::exception& error) {
  fmt::print(stderr, "parking: {}\n", error.what());
  return 1;
}
