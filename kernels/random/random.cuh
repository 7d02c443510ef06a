// Fills a buffer with rows of random weights.
#pragma once

#include <everkernel/tile.hpp>

#include <kernels/random/random_arguments.hpp>

namespace everkernel::detail {

struct FillRandom {
  using Arguments = RandomArguments;
  static constexpr bool kCompiledApart = true;

  static __device__ void run(const Arguments& given, Tile tile) {
    const Arguments arguments = given;
    const std::uint32_t columns = arguments.weights.columns;
    const auto [begin, end] = tile.share(arguments.rows);
#pragma unroll 1
    for (std::uint32_t row = begin; row < end; ++row) {
#pragma unroll 2
      for (std::uint32_t column = threadIdx.x; column < columns; column += kBlockThreads) {
        arguments.output[std::size_t{row} * columns + column] =
            Bf16(arguments.weights(arguments.first_row + row, column));
      }
    }
  }
};

}  // namespace everkernel::detail
