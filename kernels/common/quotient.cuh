// A quick division of small integers.
#pragma once

#include <everkernel/portable.hpp>

namespace everkernel::detail {

/// Exact below 2^21, in a fifth of the instructions. A task's first load waits for a dozen of them.
__device__ __forceinline__ std::uint32_t quotient(std::uint32_t dividend, std::uint32_t divisor) {
  return static_cast<std::uint32_t>(__fdividef(dividend + 0.5F, divisor));
}

}  // namespace everkernel::detail
