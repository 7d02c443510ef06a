// The GEMM's activation functions.
#pragma once

#include <everkernel/gemm_kinds.hpp>

namespace everkernel::detail {

/// SiLU and the tanh form of GELU are both the value times a sigmoid.
__device__ __forceinline__ float activate(Activation activation, float value) {
  const float slope = activation == Activation::silu ? 1 : fmaf(0.07135481F * value, value, 1.5957691F);
  return __fdividef(value, 1 + __expf(-slope * value));
}

}  // namespace everkernel::detail
