// Times task types that a user might write. own_kernels.cu times the same work as ordinary kernels. Prints JSON.
#include "own_tasks.cuh"

#include <everkernel/decoder.hpp>

#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <random>

#include "own_problems.hpp"
#include "support/median.hpp"

namespace {

using everkernel::Tile;

const std::string kSource =
#include "benchmarks/own_search.cuh.txt"
#include "benchmarks/own_tasks.cuh.txt"
    ;

everkernel::TypeDefinition<MapArguments> map_definition(bool gathers, bool in_batches) {
  return {.name = "Map",
          .source = kSource,
          .parameters = {fmt::format("{}", gathers), fmt::format("{}", in_batches)},
          .cpu = gathers ? map_in_batches<true> : map_in_batches<false>};
}

void begin_on_cpu(const SearchArguments& on, Tile tile) {
  if (tile.index != 0) return;
  std::fill_n(on.levels.data(), on.levels.size(), -1);
  on.levels[0] = 0;
}

void expand_on_cpu(const SearchArguments& on, Tile tile) {
  if (tile.index != 0) return;
  const auto level = static_cast<int>(tile.iteration);
  on.done[0] = 1;
  for (std::size_t edge = 0; edge < on.neighbours.size(); ++edge) {
    if (on.levels[edge / 4] != level) continue;
    on.done[0] = 0;
    if (int& found = on.levels[on.neighbours[edge]]; found < 0) found = level + 1;
  }
}

double time_map(everkernel::Runtime& runtime, const everkernel::TaskType<MapArguments>& type,
                const MapProblem& problem) {
  const auto places = runtime.upload(problem.places);
  const auto x = runtime.upload(problem.x);
  const auto y = runtime.allocate<float>(problem.items());
  const everkernel::Task task = type({places, x, y});
  runtime.submit(task);
  problem.check(runtime.download(y));
  return median_us([&] { runtime.submit(task, {.runs = kQueuedMaps}).wait(); }, kOwnTrials) / kQueuedMaps;
}

/// In a kernel of its own, as a program that only searches has it.
double time_level(const SearchProblem& problem) {
  everkernel::Runtime runtime;
  const auto search = [](const char* begins, void (*cpu)(const SearchArguments&, Tile)) {
    return everkernel::TaskType<SearchArguments>(
        {.name = "Search", .source = kSource, .parameters = {begins}, .cpu = cpu});
  };
  const auto neighbours = runtime.upload(problem.neighbours);
  const auto levels = runtime.allocate<int>(problem.vertices());
  const auto queues = runtime.allocate<std::uint32_t>(std::size_t{2} * problem.vertices());
  const auto sizes = runtime.allocate<std::uint32_t>(3);
  const auto done = runtime.allocate<std::uint32_t>(1);
  const SearchArguments arguments{neighbours, levels, queues, sizes, done};
  everkernel::Graph graph;
  graph.add(search("true", begin_on_cpu), arguments);
  graph.repeat({.until = done}, [&] { graph.add(search("false", expand_on_cpu), arguments); });
  const everkernel::Program program = runtime.compile(graph);
  const double us = median_us([&] { runtime.submit(program).wait(); }, kOwnTrials);
  problem.check(runtime.download(levels));
  return us / problem.levels();
}

/// From new source, which no cache can have, to the end of its first task.
double time_edit(everkernel::Runtime& runtime, const everkernel::TaskType<MapArguments>& type) {
  everkernel::TypeDefinition<MapArguments> edited = map_definition(false, true);
  edited.source += fmt::format("constexpr unsigned kEdit = {};\n", std::random_device()());
  return time_us([&] {
    runtime.replace_type(type, edited);
    runtime.submit(type({})).wait();
  });
}

}  // namespace

int main(int argc, char** argv) try {
  int bits = kMapBits;
  std::uint32_t side = kMeshSide;
  std::string model;
  CLI::App app("Times task types that a user might write, and prints JSON.");
  app.add_option("--bits", bits, "The arrays have 2^bits floats")->check(CLI::Range(6, 30))->capture_default_str();
  app.add_option("--side", side, "Of the mesh that is searched")->check(CLI::Range(1, 4096))->capture_default_str();
  app.add_option("--model", model, "Also time a type in one kernel with a Decoder of this preset or folder");
  CLI11_PARSE(app, argc, argv);

  everkernel::Runtime runtime;
  const auto map = [](bool gathers, bool in_batches) {
    return everkernel::TaskType<MapArguments>(map_definition(gathers, in_batches));
  };
  const std::array maps{map(false, false), map(false, true), map(true, false), map(true, true)};
  runtime.prepare(std::vector{maps[0]({}), maps[1]({}), maps[2]({}), maps[3]({})});

  nlohmann::json results;
  const auto add = [&](const char* name, const char* kernel, double us) {
    results.push_back({{"name", name}, {"kernel", kernel}, {"us", us}});
  };
  const MapProblem axpy(bits, false);
  const MapProblem gather(bits, true);
  add("y += a x, a plain loop", "axpy", time_map(runtime, maps[0], axpy));
  add("y += a x, for_each_item", "axpy", time_map(runtime, maps[1], axpy));
  add("gather, a plain loop", "gather", time_map(runtime, maps[2], gather));
  add("gather, for_each_item", "gather", time_map(runtime, maps[3], gather));
  runtime.park();
  add("a level of a search, as a loop in a Graph", "level", time_level(SearchProblem(side)));
  add("from an edit of one type to its first result", "", time_edit(runtime, maps[1]));
  if (!model.empty()) {
    const everkernel::Decoder decoder(everkernel::Model::load(runtime, model), {.max_running = 1, .cache_tokens = 64});
    add("y += a x, for_each_item, beside a Decoder", "axpy", time_map(runtime, maps[1], axpy));
  }
  fmt::print("{}\n", nlohmann::json{{"device", runtime.device().name}, {"results", results}}.dump());
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "own_tasks: {}\n", error.what());
  return 1;
}
