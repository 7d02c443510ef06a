// Each row has a team of threads: all of them if rows are few or columns change their order, and else one warp.
#pragma once

#include <everkernel/numbers.hpp>
#include <everkernel/streaming.cuh>

#include <kernels/norm/norm_arguments.hpp>

namespace everkernel::detail {

template <class Input, class Output, bool kNorm, bool kCentre, bool kReorder, bool kAdd>
struct NormRows {
  using Arguments = NormArguments;

  /// Columns change their order in shared memory, where a scattered read does not cost a whole sector.
  static constexpr int kStaged = kReorder ? kStageBytes / sizeof(Output) : 1;

  struct Shared {
    float2 warp_sums[kStreamingThreads / 32];
    Output staged[kStaged];
  };

  /// How many values a thread asks for before it uses one.
  static constexpr int kBatch = 8;

  struct Team {
    int member;
    int size;
  };

  struct Statistics {
    float mean;
    float scale;
  };

  static __device__ Statistics measure(const Arguments& arguments, const Input* input, Team team, StreamingTile& tile,
                                       Shared& shared) {
    const int columns = arguments.columns;
    // Sums about one of the values lose little when the mean is taken out, however large that is.
    const float origin = kCentre ? static_cast<float>(input[0]) : 0;
    float sum = 0, squares = 0;
#pragma unroll 1
    for (int first = team.member; first < columns; first += 2 * kBatch * team.size) {
      float values[2 * kBatch];
#pragma unroll
      for (int i = 0; i < 2 * kBatch; ++i) {
        values[i] = static_cast<float>(input[min(first + i * team.size, columns - 1)]);
      }
#pragma unroll
      for (int i = 0; i < 2 * kBatch; ++i) {
        const float value = first + i * team.size < columns ? values[i] - origin : 0;
        sum += value;
        squares += value * value;
      }
    }
    for (int distance = 16; distance > 0; distance /= 2) {
      if constexpr (kCentre) sum += __shfl_xor_sync(~0U, sum, distance);
      squares += __shfl_xor_sync(~0U, squares, distance);
    }
    if (team.size > 32) {
      if (tile.thread % 32 == 0) shared.warp_sums[tile.thread / 32] = {sum, squares};
      tile.sync();
      sum = squares = 0;
      for (const float2 part : shared.warp_sums) sum += part.x, squares += part.y;
    }
    const float share = __fdividef(1, static_cast<float>(columns));
    const float mean = kCentre ? sum * share : 0;
    const float variance = squares * share - mean * mean;
    return {origin + mean, rsqrtf((variance < 0 ? 0 : variance) + arguments.epsilon)};
  }

  // They come from DRAM, and can be on their way while the row is measured.
  static __device__ void prefetch_weights(const Arguments& arguments, int thread) {
    constexpr int kLineFloats = 32;
    const int column = min(thread * kLineFloats, arguments.columns - 1);
    prefetch_to_l2(&arguments.gains[column]);
    if constexpr (kCentre) prefetch_to_l2(&arguments.bias[column]);
  }

  /// Normalises `count` columns from `begin` on.
  static __device__ void write(const Arguments& arguments, const Input* input, Statistics statistics, Team team,
                               int begin, int count, Output* output) {
#pragma unroll 1
    for (int first = team.member; first < count; first += kBatch * team.size) {
      float values[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        // A thread's own first column stands in for those past the end, since no other thread writes it.
        const int to = first + i * team.size < count ? first + i * team.size : first, from = begin + to;
        values[i] = static_cast<float>(input[from]);
        if constexpr (kNorm) values[i] = (values[i] - statistics.mean) * statistics.scale * arguments.gains[from];
        if constexpr (kCentre) values[i] += arguments.bias[from];
        if constexpr (kAdd) values[i] += static_cast<float>(output[to]);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * team.size < count) output[first + i * team.size] = Output(values[i]);
      }
    }
  }

  /// Writes the outputs that come from the staged columns.
  static __device__ void deal_out(const Arguments& arguments, const Shared& shared, int begin, int thread,
                                  Output* output) {
    const int columns = arguments.columns;
#pragma unroll 1
    for (int first = thread; first < columns; first += 2 * kBatch * kStreamingThreads) {
      std::uint32_t from[2 * kBatch];
#pragma unroll
      for (int i = 0; i < 2 * kBatch; ++i)
        from[i] = arguments.order[min(first + i * kStreamingThreads, columns - 1)] - begin;
#pragma unroll
      for (int i = 0; i < 2 * kBatch; ++i) {
        const int to = first + i * kStreamingThreads;
        if (to < columns && from[i] < kStaged) output[to] = shared.staged[from[i]];
      }
    }
  }

  static __device__ void run(const Arguments& arguments, StreamingTile& tile, Shared& shared) {
    const int thread = tile.thread, columns = arguments.columns;
    const bool alone = arguments.rows_per_tile == 1;
    const Team team = alone ? Team{thread, kStreamingThreads} : Team{thread % 32, 32};
    const int row = tile.index * arguments.rows_per_tile + (alone ? 0 : thread / 32);
    if (!arguments.is_live(row)) return;
    const Input* input = arguments.input.as<const Input>() + std::int64_t{arguments.source_of(row)} * columns;
    Output* output = arguments.output.as<Output>() + std::int64_t{row} * columns;

    Statistics statistics{};
    if constexpr (kNorm) {
      if (alone) prefetch_weights(arguments, thread);
      statistics = measure(arguments, input, team, tile, shared);
    }
    if constexpr (kReorder) {
#pragma unroll 1
      for (int begin = 0; begin < columns; begin += kStaged) {
        if (begin > 0) tile.sync();
        write(arguments, input, statistics, team, begin, min(columns - begin, kStaged), shared.staged);
        tile.sync();
        deal_out(arguments, shared, begin, thread, output);
      }
    } else {
      write(arguments, input, statistics, team, 0, columns, output);
    }
  }
};

}  // namespace everkernel::detail
