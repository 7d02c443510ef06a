// Normalises rows, rounds them to the weights' type and tiles them, for a medium or wide GEMM.
#pragma once

#include <everkernel/streaming.cuh>

#include <kernels/common/mma.cuh>
#include <kernels/gemm/arguments.hpp>

namespace everkernel::detail {

/// An item is 8 rows, or a part of their columns if there would be SMs to spare.
template <class Input, class Weight, bool kNorm>
struct TileRows {
  using Arguments = TilingArguments;
  static constexpr bool kCompiledApart = true;

  static constexpr bool kScalesLate = kNorm && scales_late(kTypeOf<Weight>);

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
      const int warp = tile.thread / 32, within = tile.thread % 32 / 4;
      float scale = 1;
      if (kScalesLate && pieces.begin == 0) {
        squares_in(arguments.tiled.as<Weight>(), arguments.rows, arguments.padded_columns)[first_row + warp] =
            mean_square(arguments, row_of(warp), tile.thread % 32);
      } else if (kNorm && !kScalesLate) {
        if (item != tile.index) tile.sync();
        shared.scales[warp] = rsqrtf(mean_square(arguments, row_of(warp), tile.thread % 32) + arguments.norm_epsilon);
        tile.sync();
        scale = shared.scales[within];
      }
      convert(arguments, row_of(within), first_row + within, scale, pieces, tile.thread);
    }
  }

  /// A warp sums one row.
  static __device__ float mean_square(const Arguments& arguments, Activations<const Input> row, int lane) {
    const int columns = arguments.columns;
    float sum = 0;
#pragma unroll 16
    for (int at = 4 * lane; at < columns; at += 4 * 32) {
      const auto four = row.load_four(at);
      sum += four[0] * four[0] + four[1] * four[1] + (four[2] * four[2] + four[3] * four[3]);
    }
    return __fdividef(sum_across_lanes<1, 16>(sum), columns);
  }

  /// With each load, a warp takes 16 columns of all 8 rows.
  static __device__ void convert(const Arguments& arguments, Activations<const Input> values, int row, float scale,
                                 Range pieces, std::uint32_t thread) {
    constexpr int kBatch = kNorm ? 8 : 16, kWarpColumns = kBatch * kBlockSide;
    const Activations<const float> gains(arguments.norm);
    const int columns = arguments.columns, end = pieces.end * kTiledColumns;
#pragma unroll 1
    for (int first = pieces.begin * kTiledColumns + thread / 32 * kWarpColumns + thread % 4 * 4; first < end;
         first += kStreamingThreads / 32 * kWarpColumns) {
      Several<Input, 4> raw[kBatch];
      Several<float, 4> gain[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int at = min(first + i * kBlockSide, min(end, columns) - 4);
        raw[i] = values.load_four(at);
        if constexpr (kNorm) gain[i] = gains.load_four(at);
      }
      Weight* to = arguments.tiled.as<Weight>() + tiled_index(row, first, arguments.rows);
      const unsigned piece_stride = tiled_index(0, kTiledColumns, arguments.rows);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const auto pair = [&](int e) {
          if constexpr (!kNorm && kIsSame<Input, Weight>)
            return reinterpret_cast<const std::uint32_t&>(raw[i].values[e]);
          const auto value = [&](int at) { return kNorm ? raw[i][at] * scale * gain[i][at] : raw[i][at]; };
          return pack_pair<Weight>(value(e), value(e + 1));
        };
        const int at = first + i * kBlockSide;
        if (at >= end) continue;
        const uint2 pairs = at < columns ? uint2{pair(0), pair(2)} : uint2{};
        Weight* place = to + i / 2 * piece_stride + i % 2 * tiled_index(0, kBlockSide, arguments.rows);
        if (arguments.rows > kMediumRows) {
          *reinterpret_cast<uint2*>(place) = pairs;
        } else {
          *reinterpret_cast<std::uint32_t*>(place) = pairs.x;
          *reinterpret_cast<std::uint32_t*>(place + tiled_index(0, 2, kMediumRows)) = pairs.y;
        }
      }
    }
  }
};

}  // namespace everkernel::detail
