// The sort's inline PTX, and its hints to the compiler.
#pragma once

#include <everkernel/sort/key_order.hpp>

namespace everkernel::detail::sort {

constexpr int kLanes = 32;
constexpr U32 kAllLanes = ~0U;

// Hides a value's origin. The compiler would otherwise work out every item's address ahead of a loop, and spill them.
template <class T>
__device__ __forceinline__ T opaque(T value) {
  if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
  return value;
}

__device__ __forceinline__ U32 thread_index() { return opaque(threadIdx.x); }
__device__ __forceinline__ U32 lane_index() { return thread_index() % kLanes; }
__device__ __forceinline__ U32 warp_index() { return thread_index() / kLanes; }

__device__ __forceinline__ U32 load_relaxed(const U32* word) {
  U32 value;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}

__device__ __forceinline__ U32 load_acquire(const U32* word) {
  U32 value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}

__device__ __forceinline__ void store_relaxed(U32* word, U32 value) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(word), "r"(value) : "memory");
}

__device__ __forceinline__ void add_relaxed(U32* word, U32 value) {
  asm volatile("red.relaxed.gpu.global.add.u32 [%0], %1;" ::"l"(word), "r"(value) : "memory");
}

__device__ __forceinline__ void add_release(U32* word, U32 value) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(word), "r"(value) : "memory");
}

__device__ __forceinline__ U32 and3(U32 a, U32 b, U32 c) {
  U32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0x80;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// The lanes that agree with this one on a bit. The multiplier inverts the vote, as the logic units are the busiest;
// its factor, -1, is taken from the grid's depth so that the compiler cannot turn it back into logic.
__device__ __forceinline__ U32 lanes_with_bit(U32 word, int bit) {
  U32 lanes;
  asm volatile(
      "{ .reg .pred p; .reg .b32 v; and.b32 v, %1, %2; setp.ne.u32 p, v, 0; vote.ballot.sync.b32 v, p, 0xffffffff;"
      "  @!p mad.lo.s32 v, v, %3, %3; mov.b32 %0, v; }"
      : "=r"(lanes)
      : "r"(word), "r"(1 << bit), "r"(-int(gridDim.z)));
  return lanes;
}

// The lanes that have the same digit. It goes by halves because ptxas 13.0 otherwise takes all seven predicate
// registers at once, and may then fail to allocate them; cub::MatchAny<8> fails here in the same way.
__device__ __forceinline__ U32 lanes_with_digit(U32 digit) {
  const U32 high = opaque(digit >> 4);
  U32 same[kDigitBits];
#pragma unroll
  for (int bit = 0; bit < kDigitBits; ++bit) same[bit] = lanes_with_bit(bit < 4 ? digit : high, bit % 4);
  return and3(and3(same[0], same[1], same[2]), and3(same[3], same[4], same[5]), same[6] & same[7]);
}

// Asks for the whole 16-byte pieces of `count` elements to be brought into L2.
template <class T>
__device__ __forceinline__ void prefetch([[maybe_unused]] const T* first, [[maybe_unused]] U32 count) {
#if __CUDA_ARCH__ >= 900
  const U64 begin = (__cvta_generic_to_global(first) + 15) / 16 * 16;
  const U64 end = __cvta_generic_to_global(first + count) / 16 * 16;
  if (begin < end) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(begin), "r"(U32(end - begin)));
#endif
}

template <class T>
__device__ __forceinline__ T* in_global_memory(T* pointer) {
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// Element `index` of the array at a global address.
template <class T>
__device__ __forceinline__ T* global_pointer(U64 address, U32 index) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(address) : "r"(index), "n"(int(sizeof(T))));
  return static_cast<T*>(__cvta_global_to_generic(address));
}

}  // namespace everkernel::detail::sort
