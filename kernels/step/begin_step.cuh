// One warp begins a decode step, a lane to a row.
#pragma once

#include <everkernel/streaming.cuh>

#include <kernels/step/begin_step.hpp>

namespace everkernel::detail {

template <int kRows>
struct BeginStep {
  using Arguments = BeginStepArguments<kRows>;

  static __device__ void run(const Arguments& arguments, StreamingTile& /*tile*/) {
    if (threadIdx.x >= kRows) return;
    const int row = kRows == 1 ? 0 : threadIdx.x;
    const RowInput input = read_row(arguments, row);
    if constexpr (kRows > 1) __syncwarp(0xFFFFFFFFU >> (32 - kRows));
    write_row(arguments, row, input);
  }
};

}  // namespace everkernel::detail
