// Normalises rows, rounds them to the weights' type and tiles them, for a wide GEMM.
#pragma once

#include <everkernel/streaming.cuh>

#include <kernels/common/mma.cuh>
#include <kernels/gemm/arguments.hpp>

namespace everkernel::detail {

/// An item is 8 rows, or a part of their columns if there would be SMs to spare.
template <class Input, class Weight, bool kNorm>
struct TileRows {
  using Arguments = TilingArguments;

  struct Shared {
    float scales[8];
  };

  static __device__ void run(const Arguments& arguments, StreamingTile& tile, Shared& shared) {
    const int rows = GemmShape{arguments.rows}.live_rows(arguments.live_rows);
    if (rows == 0) return;
    const std::uint32_t groups = ceil_div(rows, 8), parts = max(1U, tile.count / groups);
    const Activations<const Input> input(arguments.input);
#pragma unroll 1
    for (std::uint32_t item = tile.index; item < groups * parts; item += tile.count) {
      const int first_row = item % groups * 8;
      const Range pieces =
          Tile{item / groups, parts}.share(static_cast<std::uint32_t>(arguments.padded_columns / kTiledColumns));
      if (pieces.begin == pieces.end) continue;
      const auto row_of = [&](int within) { return input.from(min(first_row + within, rows - 1) * arguments.columns); };
      if (kNorm) {
        if (item != tile.index) tile.sync();
        shared.scales[tile.thread / 32] = scale_of(arguments, row_of(tile.thread / 32), tile.thread % 32);
        tile.sync();
      }
      const int within = tile.thread % 32 / 4;
      convert(arguments, row_of(within), first_row + within, kNorm ? shared.scales[within] : 1, pieces, tile.thread);
    }
  }

  /// A warp sums one row.
  static __device__ float scale_of(const Arguments& arguments, Activations<const Input> row, int lane) {
    const int columns = arguments.columns;
    float sum = 0;
#pragma unroll 16
    for (int at = 4 * lane; at < columns; at += 4 * 32) {
      const auto four = row.load_four(at);
      sum += four[0] * four[0] + four[1] * four[1] + (four[2] * four[2] + four[3] * four[3]);
    }
    return rsqrtf(__fdividef(sum_across_lanes<1, 16>(sum), columns) + arguments.norm_epsilon);
  }

  /// A warp takes a piece, and a lane 8 columns of one of its rows.
  static __device__ void convert(const Arguments& arguments, Activations<const Input> values, int row, float scale,
                                 Range pieces, std::uint32_t thread) {
    constexpr int kBatch = kNorm ? 4 : 32 / sizeof(Input), kStride = kStreamingThreads / 32 * kTiledColumns;
    const Activations<const float> gains(arguments.norm);
    const int columns = arguments.columns, end = pieces.end * kTiledColumns;
#pragma unroll 1
    for (int first = (pieces.begin + thread / 32) * kTiledColumns + thread % 4 * 8; first < end;
         first += kBatch * kStride) {
      Several<Input, 4> raw[2 * kBatch];
      Several<float, 4> gain[2 * kBatch];
#pragma unroll
      for (int i = 0; i < 2 * kBatch; ++i) {
        const int at = min(first + i / 2 * kStride, min(end, columns) - 8) + i % 2 * 4;
        raw[i] = values.load_four(at);
        gain[i] = kNorm ? gains.load_four(at) : Several<float, 4>{1, 1, 1, 1};
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int at = first + i * kStride;
        const auto pair = [&](int half, int e) {
          const int from = 2 * i + half;
          if constexpr (!kNorm && kIsSame<Input, Weight>)
            return reinterpret_cast<const std::uint32_t&>(raw[from].values[e]);
          return pack_pair<Weight>(raw[from][e] * scale * gain[from][e], raw[from][e + 1] * scale * gain[from][e + 1]);
        };
        if (at >= end) break;
        *reinterpret_cast<uint4*>(arguments.tiled.as<Weight>() + tiled_index(row, at, arguments.rows)) =
            at < columns ? uint4{pair(0, 0), pair(0, 2), pair(1, 0), pair(1, 2)} : uint4{};
      }
    }
  }
};

}  // namespace everkernel::detail
