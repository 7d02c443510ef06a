// Looks a token up in a packed matrix.
#pragma once

#include <everkernel/streaming.cuh>

#include <kernels/common/activations.cuh>
#include <kernels/embedding/arguments.hpp>

namespace everkernel::detail {

template <class Weight>
struct Embedding {
  using Arguments = EmbeddingArguments;

  static __device__ void run(const Arguments& arguments, StreamingTile& tile) {
    const PackedLayout layout = arguments.layout;
    const int token = arguments.tokens[tile.index];
    if (token < 0 || token >= layout.rows) return;
    const Activations<float> output(arguments.output);

    // The row comes from DRAM, so a thread asks for several pieces before it uses one.
    constexpr int kBatch = 4, kStride = 2 * kStreamingThreads;
#pragma unroll 1
    for (int first = 2 * tile.thread; first < layout.columns; first += kBatch * kStride) {
      std::uint32_t words[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int column = min(first + i * kStride, layout.columns - 2);
        words[i] = arguments.table.as<const std::uint32_t>()[layout.index(token, column) / 2];
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int column = first + i * kStride;
        if (column >= layout.columns) break;
        const auto pair = reinterpret_cast<const Several<Weight, 2>&>(words[i]);
        output.store(tile.index * layout.columns + column, pair[0]);
        output.store(tile.index * layout.columns + column + 1, pair[1]);
      }
    }
  }
};

}  // namespace everkernel::detail
