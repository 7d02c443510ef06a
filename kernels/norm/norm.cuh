#pragma once

#include <everkernel/streaming.cuh>

#include <kernels/norm/norm_arguments.hpp>

namespace everkernel::detail {

struct NormRows {
  using Arguments = NormArguments;

  struct Shared {
    float warp_squares[kStreamingThreads / 32];
  };

  static __device__ void run(const Arguments& arguments, StreamingTile& tile, Shared& shared) {
    if (!arguments.is_live(tile.index)) return;
    const auto columns = static_cast<std::uint32_t>(arguments.gains.size());
    const float* input = &arguments.input[std::size_t{tile.index} * columns];
    float* output = &arguments.output[std::size_t{tile.index} * columns];

    float squares = 0;
    for (std::uint32_t i = threadIdx.x; i < columns; i += kStreamingThreads) squares += input[i] * input[i];
    for (int distance = 16; distance > 0; distance /= 2) squares += __shfl_xor_sync(~0U, squares, distance);
    if (threadIdx.x % 32 == 0) shared.warp_squares[threadIdx.x / 32] = squares;
    tile.sync();

    float total = 0;
    for (const float part : shared.warp_squares) total += part;
    const float scale = rsqrtf(__fdividef(total, static_cast<float>(columns)) + arguments.epsilon);
    for (std::uint32_t i = threadIdx.x; i < columns; i += kStreamingThreads) {
      output[i] = input[i] * scale * arguments.gains[i];
    }
  }
};

}  // namespace everkernel::detail
