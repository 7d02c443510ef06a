// The loads and stores of values that may be handed off. Zero bits mean that a value has not come, so a zero travels as
// minus zero.
//
// The PTX memory model lets a load race with a store only if both have one size, and counts a vector as its elements.
// So both go by words of 32 bits. Polls of 16-bit elements would not do: ptxas makes each wait for the one before.
#pragma once

#include <everkernel/numbers.hpp>

namespace everkernel::detail {

/// Loads `word` anew if `wanted`. Another SM may be writing it.
__device__ __forceinline__ void poll(std::uint32_t& word, const void* address, bool wanted = true) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p ld.relaxed.gpu.global.u32 %0, [%1];}"
               : "+r"(word)
               : "l"(address), "r"(std::uint32_t{wanted})
               : "memory");
}

/// Two floats, or four 16-bit numbers.
__device__ __forceinline__ void poll(uint2& word, const void* address, bool wanted = true) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; @p ld.relaxed.gpu.global.v2.u32 {%0, %1}, [%2];}"
               : "+r"(word.x), "+r"(word.y)
               : "l"(address), "r"(std::uint32_t{wanted})
               : "memory");
}

__device__ __forceinline__ void poll(uint4& word, const void* address, bool wanted = true) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0; @p ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];}"
               : "+r"(word.x), "+r"(word.y), "+r"(word.z), "+r"(word.w)
               : "l"(address), "r"(std::uint32_t{wanted})
               : "memory");
}

/// Four floats.
__device__ __forceinline__ bool has_come(uint4 word) { return min(min(word.x, word.y), min(word.z, word.w)) != 0; }

/// Of four 16-bit numbers. It is not 0 if any has yet to come.
__device__ __forceinline__ std::uint32_t missing_in(uint2 word) {
  return (((word.x - 0x00010001) & ~word.x) | ((word.y - 0x00010001) & ~word.y)) & 0x80008000;
}

__device__ __forceinline__ bool has_come(uint2 word) { return missing_in(word) == 0; }

/// Stores a value that other SMs may be polling, if it is `handed` off.
__device__ __forceinline__ void hand(float* address, float value, bool handed) {
  const std::uint32_t bits = __float_as_uint(value);
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(address), "r"(handed && bits == 0 ? 0x80000000 : bits)
               : "memory");
}

/// Stores two neighbouring 16-bit numbers that other SMs may be polling.
__device__ __forceinline__ void hand_pair(void* address, std::uint32_t pair) {
  const std::uint32_t signs = ((pair & 0xFFFF) == 0 ? 0x8000 : 0) | (pair >> 16 == 0 ? 0x80000000 : 0);
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(address), "r"(pair | signs) : "memory");
}

template <class T>
__device__ __forceinline__ void hand_pair(T* address, T first, T second, bool handed) {
  const std::uint32_t pair = first.bits | std::uint32_t{second.bits} << 16;
  if (handed) return hand_pair(address, pair);
  *reinterpret_cast<std::uint32_t*>(address) = pair;
}

/// One of them alone is merged into its word, which takes longer.
template <class T>
__device__ __forceinline__ void hand(T* address, T value, bool handed) {
  if (!handed) {
    *address = value;
    return;
  }
  const auto at = reinterpret_cast<std::uintptr_t>(address);
  const std::uint32_t bits = value.bits == 0 ? 0x8000 : value.bits, shift = at % 4 * 8;
  asm volatile("red.relaxed.gpu.global.and.b32 [%0], %1; red.relaxed.gpu.global.or.b32 [%0], %2;" ::"l"(at / 4 * 4),
               "r"(0xFFFF0000 >> shift), "r"(bits << shift)
               : "memory");
}

}  // namespace everkernel::detail
