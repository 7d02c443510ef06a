// Makes one layer's own embedding of each row, and gates it. A warp takes a row.
#pragma once

#include <everkernel/hand_off.cuh>

#include <kernels/common/mma.cuh>
#include <kernels/embedding/arguments.hpp>

namespace everkernel::detail {

template <int kWidth>
struct LayerInput {
  using Arguments = LayerInputArguments;
  static constexpr bool kCompiledApart = true;
  static constexpr int kEach = (kWidth + 31) / 32;

  static __device__ void run(const Arguments& on, StreamingTile& tile) {
    const int lane = tile.thread % 32;
#pragma unroll 1
    for (unsigned row = tile.index * kComputeWarps + tile.thread / 32; row < on.rows.size();
         row += tile.count * kComputeWarps) {
      float results[kEach] = {};
      if (on.rows[row].position >= 0) compute(on, row, results, tile);
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        if (32 * i + lane < kWidth) send(&on.output[row * kWidth + 32 * i + lane], results[i], on.hands_off);
      }
    }
  }

  static __device__ void compute(const Arguments& on, int row, float (&results)[kEach], StreamingTile& tile) {
    const int lane = tile.thread % 32;
    const auto column = [&](int i) { return min(32 * i + lane, kWidth - 1); };
    int indices[kEach];
    float values[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) indices[i] = (row * on.layers + on.layer) * kWidth + column(i);
    receive(values, on.projected, indices, tile);

    float squares = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) squares += 32 * i + lane < kWidth ? values[i] * values[i] : 0;
    const float factor = rsqrtf(sum_across_lanes<1, 16>(squares) * (1.0F / kWidth) + on.epsilon);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      results[i] = (values[i] * factor * on.gains[column(i)] + on.looked_up[indices[i]]) * Arguments::kHalfRoot;
      indices[i] = row * kWidth + column(i);
    }
    receive(values, on.gate, indices, tile);
#pragma unroll
    for (int i = 0; i < kEach; ++i) results[i] *= values[i];
  }
};

}  // namespace everkernel::detail
