// Tensor-core instructions. Lane l holds rows l / 4 and l / 4 + 8, and columns 2 (l % 4) and the next, of a result.
#pragma once

#include <everkernel/numbers.hpp>

#include <kernels/common/activations.cuh>

namespace everkernel::detail {

/// Two floats as two 16-bit numbers in one word.
template <class T>
__device__ __forceinline__ std::uint32_t pack_pair(float low, float high) {
  std::uint32_t word;
  if constexpr (kIsSame<T, Bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

/// a b + c, on two 16-bit numbers at once.
template <class T>
__device__ __forceinline__ std::uint32_t fma_pairs(std::uint32_t a, std::uint32_t b, std::uint32_t c) {
  if constexpr (kIsSame<T, Bf16>) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
}

template <class T>
__device__ __forceinline__ std::uint32_t multiply_pairs(std::uint32_t a, std::uint32_t b) {
  return fma_pairs<T>(a, b, 0x80008000);
}

template <class T>
__device__ __forceinline__ std::uint32_t add_pairs(std::uint32_t a, std::uint32_t b) {
  return fma_pairs<T>(a, kIsSame<T, Bf16> ? 0x3F803F80 : 0x3C003C00, b);
}

/// (word & mask) | bits, which the compiler would make two instructions.
__device__ __forceinline__ std::uint32_t mask_and_set(std::uint32_t word, std::uint32_t mask, std::uint32_t bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(word) : "r"(mask), "r"(bits));
  return word;
}

/// Each digit of `order` picks a byte of `low` and `high`; with 8 added, that byte's sign.
__device__ __forceinline__ std::uint32_t permute_bytes(std::uint32_t low, std::uint32_t high, std::uint32_t order) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(order));
  return low;
}

/// sums (16 x 8) += a (16 x 16) b (16 x 8)
template <class T>
__device__ __forceinline__ void mma(float (&sums)[4], uint4 a, std::uint32_t b0, std::uint32_t b1) {
  if constexpr (kIsSame<T, Bf16>) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
  } else {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
  }
}

/// Four lanes hold 16 numbers in order, and this one is number `place` of them. Returns its share as a B operand:
/// pairs `place` and `place + 4`.
__device__ __forceinline__ uint2 to_operand(uint2 pairs, unsigned place) {
  const std::uint32_t a = __shfl_sync(0xFFFFFFFF, place < 2 ? pairs.x : pairs.y, place / 2 + place % 2 * 2, 4);
  const std::uint32_t b = __shfl_sync(0xFFFFFFFF, place < 2 ? pairs.y : pairs.x, place / 2 + 2 - place % 2 * 2, 4);
  return place % 2 == 0 ? uint2{a, b} : uint2{b, a};
}

/// The way back.
__device__ __forceinline__ uint2 from_operand(uint2 pairs, unsigned place) {
  const std::uint32_t a = __shfl_sync(0xFFFFFFFF, place % 2 == 0 ? pairs.x : pairs.y, place % 2 * 2 + place / 2, 4);
  const std::uint32_t b = __shfl_sync(0xFFFFFFFF, place % 2 == 0 ? pairs.y : pairs.x, place % 2 * 2 + 1 - place / 2, 4);
  return place < 2 ? uint2{a, b} : uint2{b, a};
}

/// Each lane gives the address of one row of kCount matrices of 8 x 8 16-bit numbers.
template <int kCount, bool kTransposed>
__device__ __forceinline__ uint4 load_matrices(std::uint32_t address) {
  uint4 words{};
  if constexpr (kCount == 4 && kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "r"(address)
                 : "memory");
  } else if constexpr (kCount == 4) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "r"(address)
                 : "memory");
  } else if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0,%1}, [%2];"
                 : "=r"(words.x), "=r"(words.y)
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0,%1}, [%2];"
                 : "=r"(words.x), "=r"(words.y)
                 : "r"(address)
                 : "memory");
  }
  return words;
}

/// Transposes an 8 x 8 matrix of 16-bit numbers that is spread over the warp.
__device__ __forceinline__ std::uint32_t transpose(std::uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

/// Combines the values of the lanes that differ only in the bits from `kFirst` to `kLast`.
template <int kFirst, int kLast, class Combine>
__device__ __forceinline__ float across_lanes(float value, Combine combine) {
#pragma unroll
  for (int bit = kFirst; bit <= kLast; bit *= 2) value = combine(value, __shfl_xor_sync(0xFFFFFFFF, value, bit));
  return value;
}

template <int kFirst, int kLast>
__device__ __forceinline__ float sum_across_lanes(float value) {
  return across_lanes<kFirst, kLast>(value, [](float a, float b) { return a + b; });
}

}  // namespace everkernel::detail
