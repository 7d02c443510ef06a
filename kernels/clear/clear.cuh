// Sets memory to zero.
#pragma once

#include <everkernel/streaming.cuh>

#include <kernels/clear/arguments.hpp>

namespace everkernel::detail {

struct Clear {
  using Arguments = ClearArguments;

  static __device__ void run(const Arguments& arguments, StreamingTile& tile) {
    const std::uint32_t words = arguments.memory.bytes() / sizeof(uint4);
#pragma unroll 1
    for (std::uint32_t at = tile.index * kStreamingThreads + tile.thread; at < words;
         at += tile.count * kStreamingThreads) {
      arguments.memory.as<uint4>()[at] = {};
    }
  }
};

}  // namespace everkernel::detail
