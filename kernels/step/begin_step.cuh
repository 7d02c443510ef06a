// Begins a step, a thread to a row.
#pragma once

#include <everkernel/streaming.cuh>

#include <kernels/step/begin_step.hpp>

namespace everkernel::detail {

struct BeginStep {
  using Arguments = BeginStepArguments;
  static constexpr bool kCompiledApart = true;

  static __device__ void run(const Arguments& arguments, StreamingTile& tile) {
    begin_step(arguments, tile.index * kStreamingThreads + tile.thread);
  }
};

}  // namespace everkernel::detail
