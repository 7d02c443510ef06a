// The side of the primitives' benchmark that nvcc builds.
#pragma once

#include <cstdint>
#include <functional>

/// The scan is exclusive, and the select picks odd words.
enum class Algorithm : std::uint8_t { reduce, scan, select };

/// Device memory.
struct Problem {
  Algorithm algorithm;
  const std::uint32_t* items;
  std::uint32_t* output;
  std::uint32_t* found;
  int count;
};

/// Returns a function that replays a CUDA graph of so many calls of CUB, and waits for it.
std::function<void()> capture_cub(const Problem& problem, int calls);
