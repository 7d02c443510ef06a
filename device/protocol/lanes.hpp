// Protocol code is run by a whole warp on the device and by one thread on the CPU. These hide the difference.
#pragma once

#include <device/protocol/layout.hpp>

#ifndef __CUDACC_RTC__
#include <cstring>
#endif

namespace everkernel::detail {

#ifdef __CUDA_ARCH__

inline constexpr int kLanes = 32;
inline constexpr std::uint32_t kAllLanes = 0xFFFFFFFF;

/// The empty `asm` makes it seem new at each call. Else the compiler would compute all that follows from it once, and
/// hold that in registers for the kernel's whole life.
EVERKERNEL_PORTABLE int lane() {
  std::uint32_t thread = threadIdx.x;
  asm volatile("" : "+r"(thread));
  return static_cast<int>(thread % kLanes);
}
EVERKERNEL_PORTABLE void sync_lanes() { __syncwarp(); }
EVERKERNEL_PORTABLE bool all_lanes(bool value) { return __all_sync(kAllLanes, value); }
EVERKERNEL_PORTABLE std::uint32_t or_lanes(std::uint32_t bits) { return __reduce_or_sync(kAllLanes, bits); }

template <class T>
EVERKERNEL_PORTABLE T from_first_lane(T value) {
  return __shfl_sync(kAllLanes, value, 0);
}

EVERKERNEL_PORTABLE void copy_word(void* to, const void* from) {
  *static_cast<std::uint32_t*>(to) = *static_cast<const std::uint32_t*>(from);
}

/// Copies whole 16-byte pieces, `kBatch` loads to a lane at a time, since each batch costs a round trip.
template <int kBatch = 1>
EVERKERNEL_PORTABLE void copy_together(void* to, const void* from, std::uint32_t bytes) {
#pragma unroll 1
  for (std::uint32_t first = lane(); first * 16 < bytes; first += kBatch * kLanes) {
    uint4 pieces[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if ((first + i * kLanes) * 16 < bytes) pieces[i] = static_cast<const uint4*>(from)[first + i * kLanes];
    }
    // The same test in other words, or its results would be kept. A warp has only seven registers for those.
    const std::uint32_t left = bytes - first * 16;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (i * kLanes * 16 < left) static_cast<uint4*>(to)[first + i * kLanes] = pieces[i];
    }
  }
  __syncwarp();
}

#else

inline constexpr int kLanes = 1;

inline int lane() { return 0; }
inline void sync_lanes() {}
inline bool all_lanes(bool value) { return value; }
inline std::uint32_t or_lanes(std::uint32_t bits) { return bits; }

template <class T>
T from_first_lane(T value) {
  return value;
}

inline void copy_word(void* to, const void* from) { std::memcpy(to, from, sizeof(std::uint32_t)); }

template <int kBatch = 1>
void copy_together(void* to, const void* from, std::uint32_t bytes) {
  if (bytes > 0) std::memcpy(to, from, round_up(bytes, 16));
}

#endif

/// Tests `done` up to so many `times`. All that lies between two tests delays the one that succeeds.
template <class Predicate>
EVERKERNEL_PORTABLE bool poll_up_to(int times, Predicate done) {
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
  for (; times > 0; --times) {
    if (done()) return true;
  }
  return false;
}

}  // namespace everkernel::detail
