// Normalises rows and rounds them to the weights' type, for a grouped product. A warp takes a row.
#pragma once

#include <everkernel/hand_off.cuh>

#include <kernels/common/mma.cuh>
#include <kernels/experts/arguments.hpp>

namespace everkernel::detail {

template <class Number>
struct RoundRows {
  using Arguments = RoundArguments;
  static constexpr bool kCompiledApart = true;
  static constexpr int kWarps = kStreamingThreads / 32;
  /// A lane asks for so many times four values at once.
  static constexpr int kBatch = 8;
  static constexpr int kWarpColumns = 4 * 32;

  static __device__ void run(const Arguments& arguments, StreamingTile& tile) {
    const int rows = GemmShape{arguments.rows}.live_rows(arguments.live_rows);
    const int columns = arguments.columns;
    const bool has_norm = !arguments.norm.empty();
    const Activations<const float> gains(arguments.norm);
    // They come from DRAM, and can be on their way while a row is measured.
    if (has_norm) prefetch_to_l2(&arguments.norm[min(static_cast<int>(32 * tile.thread), columns - 1)]);
#pragma unroll 1
    for (int row = tile.index * kWarps + tile.thread / 32; row < rows; row += tile.count * kWarps) {
      const float scale = has_norm ? norm_scale(arguments, row, tile) : 1;
      Number* output = arguments.output.as<Number>() + static_cast<std::size_t>(row) * columns;
#pragma unroll 1
      for (int first = tile.thread % 32 * 4; first < columns; first += kBatch * kWarpColumns) {
        Several<float, 4> gain[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          gain[i] =
              has_norm ? gains.load_four(min(first + i * kWarpColumns, columns - 4)) : Several<float, 4>{1, 1, 1, 1};
        }
        uint4 words[kBatch];
        fetch(words, arguments, row, first, tile);
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const auto four = reinterpret_cast<const Several<float, 4>&>(words[i]);
          const auto value = [&](int at) { return four[at] * scale * gain[i][at]; };
          const uint2 pairs{pack_pair<Number>(value(0), value(1)), pack_pair<Number>(value(2), value(3))};
          const int column = first + i * kWarpColumns;
          if (column < columns) *reinterpret_cast<uint2*>(output + column) = pairs;
        }
      }
    }
  }

  static __device__ float norm_scale(const Arguments& arguments, int row, StreamingTile& tile) {
    float sum = 0;
#pragma unroll 1
    for (int first = tile.thread % 32 * 4; first < arguments.columns; first += kBatch * kWarpColumns) {
      uint4 words[kBatch];
      fetch(words, arguments, row, first, tile);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const auto four = reinterpret_cast<const Several<float, 4>&>(words[i]);
        sum += four[0] * four[0] + four[1] * four[1] + (four[2] * four[2] + four[3] * four[3]);
      }
    }
    __syncwarp();
    return rsqrtf(__fdividef(sum_across_lanes<1, 16>(sum), arguments.columns) + arguments.norm_epsilon);
  }

  /// Zeros lie past the row's end.
  static __device__ void fetch(uint4 (&words)[kBatch], const Arguments& arguments, int row, int first,
                               StreamingTile& tile) {
    const float* input = arguments.input.data() + static_cast<std::size_t>(row) * arguments.columns + first;
    const auto lacks = [&](int i) { return first + i * kWarpColumns < arguments.columns && !has_come(words[i]); };
#pragma unroll
    for (int i = 0; i < kBatch; ++i) words[i] = {};
    tile.wait_until([&] {
      bool any = false;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) poll(words[i], input + i * kWarpColumns, lacks(i));
#pragma unroll
      for (int i = 0; i < kBatch; ++i) any |= lacks(i);
      return !any || !arguments.input.polled();
    });
  }
};

}  // namespace everkernel::detail
