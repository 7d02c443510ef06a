// Like PrepareHeads, for queries that have gates between them, and for a norm of each head. A warp takes a head.
#pragma once

#include <everkernel/hand_off.cuh>

#include <kernels/common/mma.cuh>
#include <kernels/heads/arguments.hpp>

namespace everkernel::detail {

template <int kHeadDim, int kTurningPairs, bool kNorm, bool kGated>
struct PrepareEachHead {
  using Arguments = HeadArguments;
  static constexpr int kEach = (kHeadDim + 31) / 32;

  static __device__ void prepare(const Arguments& arguments, const OneHead& head, int position, StreamingTile& tile) {
    const HeadSettings& settings = arguments.settings;
    const int lane = tile.thread % 32;
    int indices[kEach];
    float gains[kEach], values[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int column = min(32 * i + lane, kHeadDim - 1);
      const int source = head.is_value ? column : source_column(column, kHeadDim, kTurningPairs);
      indices[i] = head.source + source;
      gains[i] = kNorm && !head.is_value ? arguments.gains[(head.is_query ? 0 : kHeadDim) + source] : 1;
      if (!head.is_value && column_turns(column, kHeadDim, kTurningPairs)) gains[i] *= settings.turning_gain;
    }
    const auto periods = static_cast<float>(position / settings.growth_period);
    float factor = head.is_query ? 1 + settings.growth_rate * __logf(1 + periods) : 1;
    receive(values, arguments.qkv, indices, tile);

    if constexpr (kNorm) {
      float squares = 0;
#pragma unroll
      for (int i = 0; i < kEach; ++i) squares += 32 * i + lane < kHeadDim ? values[i] * values[i] : 0;
      squares = sum_across_lanes<1, 16>(squares);
      if (!head.is_value) factor *= rsqrtf(squares * (1.0F / kHeadDim) + settings.norm_epsilon);
    }
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int column = 32 * i + lane;
      if (column < kHeadDim)
        send(&arguments.output[head.first + column], values[i] * factor * gains[i], arguments.hands_off);
    }
  }

  static __device__ void run(const Arguments& arguments, StreamingTile& tile) {
    const unsigned items = arguments.output.size() / kHeadDim;
#pragma unroll 1
    for (unsigned item = tile.index * kComputeWarps + tile.thread / 32; item < items;
         item += tile.count * kComputeWarps) {
      const OneHead head(arguments.settings, kHeadDim, kGated, item);
      const int position = arguments.rows[head.row].position;
      if (position >= 0) prepare(arguments, head, position, tile);
    }
  }
};

}  // namespace everkernel::detail
