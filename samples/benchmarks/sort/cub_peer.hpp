// The side of the sort benchmark that nvcc builds: CUB, and the kernels that make and compare the data.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

enum class Distribution : std::uint8_t { random, equal, sorted, reversed, low_entropy, few_values, skewed };

/// Device memory. `values` and `sorted_values` are null for keys alone.
struct SortProblem {
  const std::uint32_t* keys;
  const std::uint32_t* values;
  std::uint32_t* sorted_keys;
  std::uint32_t* sorted_values;
  std::uint32_t count;
};

void generate(std::uint32_t* keys, std::size_t count, Distribution distribution, std::uint64_t seed);

bool are_equal(const std::uint32_t* a, const std::uint32_t* b, std::size_t count);

/// Returns a function that replays a CUDA graph of `sorts` calls of cub::DeviceRadixSort, and waits for it.
std::function<void()> capture_cub(const SortProblem& problem, int sorts);
