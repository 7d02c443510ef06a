// Writes rows of a matrix into the packed layout.
#pragma once

#include <kernels/gemm/pack_arguments.hpp>

namespace everkernel::detail {

struct Pack {
  using Arguments = PackArguments;

  static __device__ void run(const Arguments& given, Tile tile) {
    const Arguments arguments = given;
    const auto [begin, end] = tile.share(arguments.rows);
    for (int row = begin + threadIdx.x / 32; row < end; row += kBlockThreads / 32) {
      for (int column = threadIdx.x % 32 * 2; column < arguments.layout.padded_columns(); column += 64) {
        pack_values(arguments, row, column);
      }
    }
  }
};

}  // namespace everkernel::detail
