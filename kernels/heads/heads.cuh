// A tile takes the queries, the keys or the values of one row at a time.
#pragma once

#include <everkernel/hand_off.cuh>

#include <kernels/common/mma.cuh>
#include <kernels/heads/arguments.hpp>

namespace everkernel::detail {

template <int kHeadDim, int kTurningPairs, bool kNorm>
struct PrepareHeads {
  using Arguments = HeadArguments;

  struct Shared {
    float warp_squares[kStreamingThreads / 32];
  };

  /// How many values a thread asks for before it uses one.
  static constexpr int kBatch = 16;

  static __device__ float norm_factor(const Arguments& arguments, const HeadPart& part, StreamingTile& tile,
                                      Shared& shared) {
    float squares = 0;
#pragma unroll 1
    for (int first = tile.thread; first < part.columns; first += kBatch * kStreamingThreads) {
      int indices[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) indices[i] = part.first + min(first + i * kStreamingThreads, part.columns - 1);
      float values[kBatch];
      receive(values, arguments.qkv, indices, tile);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * kStreamingThreads < part.columns) squares += values[i] * values[i];
      }
    }
    squares = sum_across_lanes<1, 16>(squares);
    // The sums of the part before may still be being read.
    tile.sync();
    if (tile.thread % 32 == 0) shared.warp_squares[tile.thread / 32] = squares;
    tile.sync();
    squares = 0;
    for (const float of_warp : shared.warp_squares) squares += of_warp;
    return rsqrtf(__fdividef(squares, static_cast<float>(part.columns)) + arguments.settings.norm_epsilon);
  }

  static __device__ void write(const Arguments& arguments, const HeadPart& part, float factor, StreamingTile& tile) {
#pragma unroll 1
    for (int first = tile.thread; first < part.columns; first += kBatch * kStreamingThreads) {
      int indices[kBatch];
      float gains[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int column = min(first + i * kStreamingThreads, part.columns - 1);
        const int source = part.is_value ? column : source_column(column, kHeadDim, kTurningPairs);
        indices[i] = part.first + source;
        gains[i] = kNorm && !part.is_value ? arguments.gains[part.first_column + source] : 1;
      }
      float values[kBatch];
      receive(values, arguments.qkv, indices, tile);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int column = first + i * kStreamingThreads;
        float value = values[i] * factor * gains[i];
        if (!part.is_value && column_turns(column, kHeadDim, kTurningPairs)) value *= arguments.settings.turning_gain;
        if (column < part.columns) send(&arguments.output[part.first + column], value, arguments.hands_off);
      }
    }
  }

  static __device__ void run(const Arguments& arguments, StreamingTile& tile, Shared& shared) {
    const HeadSettings& settings = arguments.settings;
    const unsigned items = HeadPart::kInRow * arguments.rows.size();
#pragma unroll 1
    for (unsigned item = tile.index; item < items; item += tile.count) {
      const HeadPart part(settings, item);
      const int position = arguments.rows[part.row].position;
      if (position < 0) continue;
      const auto periods = static_cast<float>(position / settings.growth_period);
      float factor = part.is_query ? 1 + settings.growth_rate * __logf(1 + periods) : 1;
      if constexpr (kNorm) {
        if (!part.is_value) factor *= norm_factor(arguments, part, tile, shared);
      }
      write(arguments, part, factor, tile);
    }
  }
};

}  // namespace everkernel::detail
