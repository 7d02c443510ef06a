// Normalises each query, key and value, or takes the last two from an earlier layer. A warp takes a head.
#pragma once

#include <everkernel/hand_off.cuh>

#include <kernels/common/mma.cuh>
#include <kernels/heads/arguments.hpp>

namespace everkernel::detail {

template <int kHeadDim>
struct NormHeads {
  using Arguments = NormHeadsArguments;
  static constexpr bool kCompiledApart = true;
  static constexpr int kEach = (kHeadDim + 31) / 32;

  static __device__ void run(const Arguments& on, StreamingTile& tile) {
    const unsigned items = on.output.size() / kHeadDim;
#pragma unroll 1
    for (unsigned item = tile.index * kComputeWarps + tile.thread / 32; item < items;
         item += tile.count * kComputeWarps) {
      const NormedHead head(on, item);
      if (on.rows[head.row].position >= 0) write(on, head, &on.output[item * kHeadDim], tile);
    }
  }

  static __device__ void write(const Arguments& on, const NormedHead& head, float* output, StreamingTile& tile) {
    const int lane = tile.thread % 32;
    int indices[kEach];
    float gains[kEach], values[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int column = min(32 * i + lane, kHeadDim - 1);
      indices[i] = head.source * kHeadDim + column;
      gains[i] = head.has_gains ? on.gains[(head.head < on.heads ? 0 : kHeadDim) + column] : 1;
    }
    receive(values, head.is_copy ? on.earlier : on.projected, indices, tile);

    float squares = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) squares += 32 * i + lane < kHeadDim ? values[i] * values[i] : 0;
    squares = sum_across_lanes<1, 16>(squares);
    const float factor = head.is_copy ? 1 : rsqrtf(squares * (1.0F / kHeadDim) + on.norm_epsilon);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (32 * i + lane < kHeadDim) send(output + 32 * i + lane, values[i] * factor * gains[i], on.hands_off);
    }
  }
};

}  // namespace everkernel::detail
