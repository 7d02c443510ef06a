// Writes rows of a matrix into the packed layout.
#pragma once

#include <kernels/gemm/pack_groups.hpp>

namespace everkernel::detail {

struct Pack {
  using Arguments = PackArguments;
  static constexpr bool kCompiledApart = true;

  static __device__ void run(const Arguments& given, Tile tile) {
    Arguments arguments = given;
    // The compiler then leaves out the other layouts.
    arguments.layout.quantization = Quantization::none;
    arguments.layout.group = 128;
    const auto [begin, end] = tile.share(static_cast<std::uint32_t>(arguments.rows));
    for (int row = begin + threadIdx.x / 32; row < end; row += kBlockThreads / 32) {
#pragma unroll 1
      for (int column = threadIdx.x % 32 * 2; column < arguments.layout.padded_columns(); column += 64) {
        pack_pair(arguments, row, column);
      }
    }
  }
};

template <class Coder>
struct PackGroups {
  using Arguments = PackArguments;
  static constexpr bool kCompiledApart = true;

  static __device__ void run(const Arguments& given, Tile tile) {
    const Arguments arguments = given;
    const auto [begin, end] = tile.share(std::size_t{1} * arguments.rows * groups_in_row(arguments.layout));
#pragma unroll 1
    for (std::size_t item = begin + threadIdx.x; item < end; item += kBlockThreads) pack_groups<Coder>(arguments, item);
  }
};

}  // namespace everkernel::detail
