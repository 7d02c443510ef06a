#include "runtime/measure/bandwidth.hpp"

#include <everkernel/runtime.hpp>

#include <algorithm>
#include <chrono>
#include <numeric>

#include "kernels/bandwidth/read_memory.cuh"
#include "kernels/built_in.hpp"

namespace everkernel::detail {
namespace {

constexpr const char* kProbeHeader = "kernels/bandwidth/read_memory.cuh";

void read_on_cpu(const ReadArguments& arguments, Tile tile) {
  const auto [begin, end] = tile.share(arguments.words.size());
  arguments.sums[tile.index] = std::accumulate(&arguments.words[begin], arguments.words.data() + end, std::uint64_t{0});
}

void fill_on_cpu(const FillProbeArguments& arguments, Tile tile) {
  const auto [begin, end] = tile.share(arguments.words.size());
  for (std::size_t i = begin; i < end; ++i) arguments.words[i] = noise_word(i);
}

/// The CPU adds up all words. On a GPU the loader fetches whole stages, and the sum has the first word of each.
std::uint64_t expected_sum(std::size_t words, bool on_gpu) {
  std::uint64_t sum = 0;
  for (std::size_t i = 0; i < words; i += on_gpu ? kProbeWords : 1) sum += noise_word(i);
  return sum;
}

Buffer<std::uint64_t> allocate_up_to(Runtime& runtime, std::size_t bytes) {
  constexpr std::size_t kLeast = std::size_t{128} << 20;  // Less would measure the caches.
  for (;; bytes /= 2) {
    try {
      return runtime.allocate<std::uint64_t>(bytes / sizeof(std::uint64_t));
    } catch (const OutOfMemory&) {
      if (bytes <= kLeast) throw;
    }
  }
}

}  // namespace

double measure_read_bandwidth(const RuntimeOptions& options) {
  Runtime runtime(options);
  const bool on_gpu = runtime.device().kind == Device::gpu;
  const auto words = allocate_up_to(runtime, std::size_t{on_gpu ? 4096U : 256U} << 20);
  std::vector<Buffer<std::uint64_t>> sums;

  const auto fill = built_in<FillProbeArguments>(kProbeHeader, {.name = "FillProbe", .cpu = fill_on_cpu});
  std::vector<Task> tasks{fill({.words = words})};
  for (const char* stages_in_flight : {"3", "12"}) {
    const auto read = built_in<ReadArguments>(
        kProbeHeader,
        {.name = "ReadMemory", .scope = Scope::streaming, .parameters = {stages_in_flight}, .cpu = read_on_cpu});
    sums.push_back(runtime.allocate<std::uint64_t>(runtime.device().sms));
    tasks.push_back(read({.words = words, .sums = sums.back()}));
  }
  runtime.prepare(tasks);
  if (options.compile_for != 0) return 0;
  runtime.submit(tasks.front()).wait();

  const std::uint32_t runs = on_gpu ? 4 : 1;
  double best = 0;
  for (int attempt = 0; attempt < 3; ++attempt) {
    for (const Task& read : std::span(tasks).subspan(1)) {
      const auto start = std::chrono::steady_clock::now();
      runtime.submit(read, {.runs = runs}).wait();
      const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
      best = std::max(best, static_cast<double>(runs * words.bytes()) / seconds.count());
    }
  }

  // Only now, since a pause between the runs would let the kernel park.
  const std::uint64_t expected = expected_sum(words.size(), on_gpu);
  for (const Buffer<std::uint64_t>& of_tiles : sums) {
    const std::vector<std::uint64_t> found = runtime.download(of_tiles);
    if (std::accumulate(found.begin(), found.end(), std::uint64_t{0}) != expected) {
      throw DeviceError("The bandwidth probe did not read what was written, so its time means nothing.");
    }
  }
  return best;
}

}  // namespace everkernel::detail
