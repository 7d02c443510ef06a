// A steady clock, on both sides.
#pragma once

#include <everkernel/portable.hpp>

#ifndef __CUDACC_RTC__
#include <chrono>
#endif

namespace everkernel::detail {

EVERKERNEL_PORTABLE std::uint64_t now_ns() {
#ifdef __CUDA_ARCH__
  std::uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
#else
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
#endif
}

}  // namespace everkernel::detail
