// Fills a buffer from a random sequence.
#pragma once

#include <everkernel/tile.hpp>

#include <kernels/random/random_arguments.hpp>

namespace everkernel::detail {

struct FillRandom {
  using Arguments = RandomArguments;

  static __device__ void run(const Arguments& arguments, Tile tile) {
    const auto [begin, end] = tile.share(arguments.output.size());
    for (std::size_t i = begin + threadIdx.x; i < end; i += kBlockThreads) {
      arguments.output[i] = Bf16(arguments.sequence[arguments.first + i]);
    }
  }
};

}  // namespace everkernel::detail
