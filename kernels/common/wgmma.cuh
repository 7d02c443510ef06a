// Products of a warp's 16 rows of weights, in registers, with up to 256 rows of tiled input, in shared memory. On
// sm_90a a warpgroup makes them together and in the background; elsewhere each warp makes its own at once.
#pragma once

#include <device/ptx.cuh>
#include <kernels/common/mma.cuh>

namespace everkernel::detail {

#if EVERKERNEL_SM90A
#define EVERKERNEL_4_SUMS(at) "+f"(sums[at]), "+f"(sums[at + 1]), "+f"(sums[at + 2]), "+f"(sums[at + 3])
#define EVERKERNEL_16_SUMS(at) \
  EVERKERNEL_4_SUMS(at), EVERKERNEL_4_SUMS(at + 4), EVERKERNEL_4_SUMS(at + 8), EVERKERNEL_4_SUMS(at + 12)
#define EVERKERNEL_32_NAMES                                                                                            \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30," \
  "%31"
#define EVERKERNEL_WGMMA_64(types)                                                          \
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." types " {" EVERKERNEL_32_NAMES \
               "}, {%32,%33,%34,%35}, %36, 1, 1, 1, 0;"                                     \
               : EVERKERNEL_16_SUMS(0), EVERKERNEL_16_SUMS(16)                              \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b))
#define EVERKERNEL_WGMMA_128(types)                                                                              \
  asm volatile(                                                                                                  \
      "wgmma.mma_async.sync.aligned.m64n128k16.f32." types " {" EVERKERNEL_32_NAMES                              \
      ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57" \
      ",%58,%59,%60,%61,%62,%63}, {%64,%65,%66,%67}, %68, 1, 1, 1, 0;"                                           \
      : EVERKERNEL_16_SUMS(0), EVERKERNEL_16_SUMS(16), EVERKERNEL_16_SUMS(32), EVERKERNEL_16_SUMS(48)            \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b))

/// One step for 64 or 128 rows of input.
template <class T, int kRows>
__device__ __forceinline__ void wgmma(float* sums, uint4 a, std::uint32_t address) {
  // Squares of 8 x 8 are 128 bytes apart along the columns and 512 along the rows. All is counted in 16 bytes.
  const std::uint64_t b = std::uint64_t{512 / 16} << 32 | (128 / 16 << 16) + address;
  constexpr bool kIsBf16 = kIsSame<T, Bf16>;
  if constexpr (kRows == 64 && kIsBf16) EVERKERNEL_WGMMA_64("bf16.bf16");
  if constexpr (kRows == 64 && !kIsBf16) EVERKERNEL_WGMMA_64("f16.f16");
  if constexpr (kRows == 128 && kIsBf16) EVERKERNEL_WGMMA_128("bf16.bf16");
  if constexpr (kRows == 128 && !kIsBf16) EVERKERNEL_WGMMA_128("f16.f16");
}
#endif

/// wgmma reads shared memory as the copy engine does.
inline constexpr bool kThreadsReadInput = !EVERKERNEL_SM90A;

/// Adds four steps of 16 columns to the sums of kRows rows, which lie like mma's, 8 rows after 8. Each piece of the
/// input has two steps.
template <class T, int kRows>
__device__ __forceinline__ void start_product(float* sums, const uint4 (&weights)[4], const void* const (&pieces)[2],
                                              [[maybe_unused]] unsigned lane) {
#if EVERKERNEL_SM90A
  const std::uint32_t addresses[2] = {shared_address(pieces[0]) / 16 % (1 << 14),
                                      shared_address(pieces[1]) / 16 % (1 << 14)};
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    const std::uint32_t at = addresses[step / 2] + step % 2 * 256 / 16;
    wgmma<T, kRows == 64 ? 64 : 128>(sums, weights[step], at);
    if constexpr (kRows > 128) wgmma<T, kRows - 128>(sums + 64, weights[step], at + 128 * 64 / 16);
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
#else
#pragma unroll
  for (int i = 0; i < 2 * kRows / 8; ++i) {
    const int piece = i / (kRows / 8), patch = i % (kRows / 8);
    uint4 b;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(b.x), "=r"(b.y), "=r"(b.z), "=r"(b.w)
                 : "r"(shared_address(pieces[piece]) + 512 * patch + 16 * lane)
                 : "memory");
    mma<T>(reinterpret_cast<float(&)[4]>(sums[4 * patch]), weights[2 * piece], b.x, b.y);
    mma<T>(reinterpret_cast<float(&)[4]>(sums[4 * patch]), weights[2 * piece + 1], b.z, b.w);
  }
#endif
}

/// Until it returns, the sums, the weights and the input belong to the product.
template <int kRows>
__device__ __forceinline__ void await_product([[maybe_unused]] float* sums) {
#if EVERKERNEL_SM90A
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
  for (int i = 0; i < kRows / 2; ++i) asm volatile("" : "+f"(sums[i])::"memory");
#endif
}

}  // namespace everkernel::detail
