// A task that leaves a mark under its number.
#pragma once

#include <everkernel/tile.hpp>

struct MarkArguments {
  everkernel::InOut<std::uint32_t> runs;
  everkernel::InOut<std::uint32_t> order;  // The number that is due, and how often another came.
  std::uint32_t number;
  std::uint32_t tiles;
};

EVERKERNEL_PORTABLE void mark_last_tile(const MarkArguments& arguments, everkernel::Tile tile) {
  if (tile.index + 1 != tile.count) return;
  ++arguments.runs[arguments.number];
  if (arguments.order[0] != arguments.number) ++arguments.order[1];
  arguments.order[0] = arguments.number + 1;
}

#ifdef __CUDACC__
struct Mark {
  using Arguments = MarkArguments;
  static __device__ void run(const Arguments& arguments, everkernel::Tile tile) {
    if (threadIdx.x == 0) mark_last_tile(arguments, tile);
  }
};
#endif
