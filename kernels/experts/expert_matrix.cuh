// One expert's weights, as a Format reads those of a GEMM.
#pragma once

#include <kernels/experts/arguments.hpp>
#include <kernels/gemm/compressed.cuh>

namespace everkernel::detail {

/// A compressed unit finds its record from the start of its own matrix.
struct ExpertMatrix {
  template <class Arguments>
  __device__ ExpertMatrix(const Arguments& arguments, int expert)
      : weights(arguments.weights_of(expert)), compressed(arguments.compressed) {}

  In<void> weights;
  bool compressed;
};

}  // namespace everkernel::detail
