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

/// For short pauses: about two to a nanosecond, and quicker to read on the device. It wraps.
EVERKERNEL_PORTABLE std::uint32_t now_cycles() {
#ifdef __CUDA_ARCH__
  std::uint32_t now;
  asm volatile("mov.u32 %0, %%clock;" : "=r"(now));
  return now;
#else
  return static_cast<std::uint32_t>(2 * now_ns());
#endif
}

/// The same count, which does not wrap. Each SM has its own.
EVERKERNEL_PORTABLE std::uint64_t now_long_cycles() {
#ifdef __CUDA_ARCH__
  std::uint64_t now;
  asm volatile("mov.u64 %0, %%clock64;" : "=l"(now)::"memory");
  return now;
#else
  return 2 * now_ns();
#endif
}

}  // namespace everkernel::detail
