// Replaces the ids that a table lacks.
#pragma once

#include <everkernel/streaming.cuh>

#include <kernels/embedding/arguments.hpp>

namespace everkernel::detail {

struct KnownTokens {
  using Arguments = KnownTokensArguments;

  static __device__ void run(const Arguments& arguments, StreamingTile& tile) {
    const unsigned index = tile.index * kStreamingThreads + tile.thread;
    if (index < arguments.tokens.size()) arguments.write(index);
  }
};

}  // namespace everkernel::detail
