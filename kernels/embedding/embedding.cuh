// Looks a token up in a packed matrix.
#pragma once

#include <everkernel/streaming.cuh>

#include <kernels/common/activations.cuh>
#include <kernels/embedding/arguments.hpp>
#include <kernels/gemm/compressed_word.hpp>

namespace everkernel::detail {

/// With kReadsCompressed it reads a compressed table as well as a plain one.
template <class Weight, bool kAdd, bool kReadsCompressed>
struct Embedding {
  using Arguments = EmbeddingArguments;

  static __device__ void run(const Arguments& arguments, StreamingTile& tile) {
    const PackedLayout layout{arguments.layout.rows, arguments.layout.columns, false};
    const int token = arguments.id(tile);
    if (token < 0 || token >= layout.rows) return;
    if (kReadsCompressed && arguments.compressed) return read_compressed(arguments, tile, layout, token);

    constexpr int kStride = 2 * kStreamingThreads;
#pragma unroll 1
    for (int first = 2 * tile.thread; first < layout.columns; first += kBatch * kStride) {
      std::uint32_t words[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int column = min(first + i * kStride, layout.columns - 2);
        words[i] = arguments.table.as<const std::uint32_t>()[layout.index<DenseFormat>(token, column) / 2];
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int column = first + i * kStride;
        if (column >= layout.columns) break;
        const auto pair = reinterpret_cast<const Several<Weight, 2>&>(words[i]);
        store(arguments, tile.index * layout.columns + column, pair[0], pair[1]);
      }
    }
  }

 private:
  // The row comes from DRAM, so a thread asks for several pieces before it uses one.
  static constexpr int kBatch = 4;

  static __device__ void read_compressed(const Arguments& arguments, StreamingTile& tile, const PackedLayout& layout,
                                         int token) {
    const int count = ceil_div(layout.columns, kBlockSide) * 4;
#pragma unroll 1
    for (int first = tile.thread; first < count; first += kBatch * kStreamingThreads) {
      CompressedWord words[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        words[i] = CompressedWord(arguments.table.data(), layout.units(), token,
                                  min(first + i * kStreamingThreads, count - 1));
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int column = CompressedWord::first_column(first + i * kStreamingThreads);
        if (column >= layout.columns) break;
        const auto [values] = words[i].weights(arguments.table.data());
        const int at = tile.index * layout.columns + column;
        store(arguments, at, static_cast<float>(values[0]), static_cast<float>(values[1]));
        if (column + 8 >= layout.columns) break;
        store(arguments, at + 8, static_cast<float>(values[2]), static_cast<float>(values[3]));
      }
    }
  }

  static __device__ void store(const Arguments& arguments, int at, float first, float second) {
    const Activations<float> output(arguments.output);
    float values[2] = {first * arguments.scale, second * arguments.scale};
    if constexpr (kAdd) values[0] += output.load(at), values[1] += output.load(at + 1);
    output.store(at, values[0]);
    output.store(at + 1, values[1]);
  }
};

}  // namespace everkernel::detail
