// The tasks of moves.hpp.
#pragma once

#include <everkernel/hand_off.cuh>

#include <kernels/draft/moves.hpp>

namespace everkernel::detail {

struct CopyColumns {
  using Arguments = CopyColumnsArguments;
  static constexpr bool kCompiledApart = true;

  static __device__ void run(const Arguments& on, StreamingTile& tile) {
    const unsigned pieces = (on.width + kMovedColumns - 1) / kMovedColumns;
#pragma unroll 1
    for (unsigned item = tile.index; item < on.rows.size() * pieces; item += tile.count) {
      const int row = item / pieces, first = item % pieces * kMovedColumns + tile.thread;
      if (on.rows[row].position < 0) continue;
      int indices[kMovesAtOnce];
#pragma unroll
      for (int i = 0; i < kMovesAtOnce; ++i)
        indices[i] = row * on.width + min(first + i * kStreamingThreads, on.width - 1);
      float values[kMovesAtOnce];
      receive(values, on.input, indices, tile);
      float* to = on.output.data() + std::size_t{1} * row * on.output_width + on.first_column;
#pragma unroll
      for (int i = 0; i < kMovesAtOnce; ++i) {
        if (first + i * kStreamingThreads < on.width) to[first + i * kStreamingThreads] = values[i];
      }
    }
  }
};

struct CarryRows {
  using Arguments = CarryArguments;
  static constexpr bool kCompiledApart = true;

  static __device__ void run(const Arguments& on, StreamingTile& tile) {
    const unsigned pieces = (on.width + kStreamingThreads - 1) / kStreamingThreads;
#pragma unroll 1
    for (unsigned item = tile.index; item < on.state_rows.size() * pieces; item += tile.count) {
      const int column = item % pieces * kStreamingThreads + tile.thread;
      if (column < on.width) carry_column(on, item / pieces, column);
    }
  }
};

}  // namespace everkernel::detail
