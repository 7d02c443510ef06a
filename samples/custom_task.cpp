// The shortest complete task type. It runs on the GPU if there is one, and else on the CPU.
#include "custom_task.cuh"

#include <everkernel/runtime.hpp>

#include <iostream>

static void axpy_on_cpu(const AxpyArguments& arguments, everkernel::Tile tile) {
  const auto [begin, end] = tile.share(arguments.y.size());
  for (std::size_t i = begin; i < end; ++i) arguments.y[i] += arguments.a * arguments.x[i];
}

int main(int /*argc*/, char** argv) try {
  everkernel::Runtime runtime;
  const auto source = std::filesystem::path(argv[0]).replace_filename("custom_task.cuh");
  const auto axpy = runtime.add_type<AxpyArguments>({.name = "Axpy", .file = source, .cpu = axpy_on_cpu});

  const auto x = runtime.upload(std::vector(100'000, 1.0F));
  const auto y = runtime.upload(std::vector(100'000, 2.0F));
  everkernel::Graph graph;
  graph.add(axpy, {.a = 3, .x = x, .y = y});  // y = 5
  graph.add(axpy, {.a = 2, .x = y, .y = x});  // x = 11: it reads y, so it waits for the first.
  runtime.submit(runtime.compile(graph)).wait();

  const bool right = runtime.download(x) == std::vector(100'000, 11.0F);
  std::cout << (right ? "The result is right" : "The result is wrong") << " on " << runtime.device().name << ".\n";
  return right ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
