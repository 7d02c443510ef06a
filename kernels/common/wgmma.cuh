// Products of a warp's 16 rows of weights with up to 256 rows of tiled input, in shared memory. On
// sm_90a a warpgroup makes them together and in the background; elsewhere each warp makes its own at once.
#pragma once

#include <device/ptx.cuh>
#include <kernels/common/mma.cuh>

namespace everkernel::detail {

#if EVERKERNEL_SM90A
#define EVERKERNEL_4_SUMS(at) "+f"(sums[at]), "+f"(sums[at + 1]), "+f"(sums[at + 2]), "+f"(sums[at + 3])
#define EVERKERNEL_16_SUMS(at) \
  EVERKERNEL_4_SUMS(at), EVERKERNEL_4_SUMS(at + 4), EVERKERNEL_4_SUMS(at + 8), EVERKERNEL_4_SUMS(at + 12)
#define EVERKERNEL_SUMS_64 EVERKERNEL_16_SUMS(0), EVERKERNEL_16_SUMS(16)
#define EVERKERNEL_SUMS_128 EVERKERNEL_SUMS_64, EVERKERNEL_16_SUMS(32), EVERKERNEL_16_SUMS(48)
#define EVERKERNEL_SUMS_192 EVERKERNEL_SUMS_128, EVERKERNEL_16_SUMS(64), EVERKERNEL_16_SUMS(80)
#define EVERKERNEL_SUMS_256 EVERKERNEL_SUMS_192, EVERKERNEL_16_SUMS(96), EVERKERNEL_16_SUMS(112)

#define EVERKERNEL_10_NAMES(tens)                                                                            \
  ",%" #tens "0,%" #tens "1,%" #tens "2,%" #tens "3,%" #tens "4,%" #tens "5,%" #tens "6,%" #tens "7,%" #tens \
  "8,%" #tens "9"
#define EVERKERNEL_NAMES_64 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9" EVERKERNEL_10_NAMES(1) EVERKERNEL_10_NAMES(2) ",%30,%31"
#define EVERKERNEL_NAMES_128                                                    \
  EVERKERNEL_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39" EVERKERNEL_10_NAMES(4) \
      EVERKERNEL_10_NAMES(5) ",%60,%61,%62,%63"
#define EVERKERNEL_NAMES_192                                             \
  EVERKERNEL_NAMES_128 ",%64,%65,%66,%67,%68,%69" EVERKERNEL_10_NAMES(7) \
      EVERKERNEL_10_NAMES(8) ",%90,%91,%92,%93,%94,%95"
#define EVERKERNEL_NAMES_256                                      \
  EVERKERNEL_NAMES_192 ",%96,%97,%98,%99" EVERKERNEL_10_NAMES(10) \
      EVERKERNEL_10_NAMES(11) ",%120,%121,%122,%123,%124,%125,%126,%127"

#define EVERKERNEL_WGMMA_OF(types, rows, operands, ...)                                                               \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #rows "k16.f32." types " {" EVERKERNEL_NAMES_##rows "}, " operands \
                                                                                                       ";"            \
               : EVERKERNEL_SUMS_##rows                                                                               \
               : __VA_ARGS__)
#define EVERKERNEL_WGMMA(rows, ...)                                                                     \
  if constexpr (kRows == rows && kIsSame<T, Bf16>) EVERKERNEL_WGMMA_OF("bf16.bf16", rows, __VA_ARGS__); \
  if constexpr (kRows == rows && kIsSame<T, Fp16>) EVERKERNEL_WGMMA_OF("f16.f16", rows, __VA_ARGS__)

/// Describes squares of 8 x 8 that follow each other along the columns, and are `stride` bytes apart along the rows.
/// `address` is in 16 bytes. Without clusters it has only 14 bits.
__device__ __forceinline__ std::uint64_t squares_at(std::uint32_t address, int step, std::uint32_t stride) {
  std::uint64_t descriptor;
  asm("mov.b64 %0, {%1, %2};" : "=l"(descriptor) : "r"((128 / 16 << 16) + address + step * 256 / 16), "r"(stride / 16));
  return descriptor;
}

__device__ __forceinline__ void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// One step, with the weights in registers.
template <class T, int kRows>
__device__ __forceinline__ void wgmma(float* sums, uint4 a, std::uint64_t b) {
  EVERKERNEL_WGMMA(64, "{%32,%33,%34,%35}, %36, 1, 1, 1, 0", "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
  EVERKERNEL_WGMMA(128, "{%64,%65,%66,%67}, %68, 1, 1, 1, 0", "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
  EVERKERNEL_WGMMA(192, "{%96,%97,%98,%99}, %100, 1, 1, 1, 0", "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
  EVERKERNEL_WGMMA(256, "{%128,%129,%130,%131}, %132, 1, 1, 1, 0", "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
}

/// With those of the warpgroup in shared memory.
template <class T, int kRows>
__device__ __forceinline__ void wgmma(float* sums, std::uint64_t a, std::uint64_t b) {
  EVERKERNEL_WGMMA(64, "%32, %33, 1, 1, 1, 0, 0", "l"(a), "l"(b));
  EVERKERNEL_WGMMA(128, "%64, %65, 1, 1, 1, 0, 0", "l"(a), "l"(b));
  EVERKERNEL_WGMMA(192, "%96, %97, 1, 1, 1, 0, 0", "l"(a), "l"(b));
  EVERKERNEL_WGMMA(256, "%128, %129, 1, 1, 1, 0, 0", "l"(a), "l"(b));
}
#endif

/// Adds steps of 16 columns to the sums of kRows rows, which lie like mma's, 8 rows after 8. Each piece of the input
/// has two steps, and is given by its address in shared memory, in 16 bytes.
template <class T, int kRows, class Weights, int kSteps>
__device__ __forceinline__ void start_product(float* sums, const Weights (&weights)[kSteps],
                                              const std::uint32_t (&pieces)[kSteps / 2],
                                              [[maybe_unused]] unsigned lane) {
#if EVERKERNEL_SM90A
  begin_products();
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    wgmma<T, kRows>(sums, weights[step], squares_at(pieces[step / 2], step % 2, 512));
  }
  commit_products();
#else
#pragma unroll
  for (int i = 0; i < kSteps / 2 * kRows / 8; ++i) {
    const int piece = i / (kRows / 8), patch = i % (kRows / 8);
    const uint4 b = load_matrices<4, false>(16 * pieces[piece] + 512 * patch + 16 * lane);
    mma<T>(reinterpret_cast<float(&)[4]>(sums[4 * patch]), weights[2 * piece], b.x, b.y);
    mma<T>(reinterpret_cast<float(&)[4]>(sums[4 * patch]), weights[2 * piece + 1], b.z, b.w);
  }
#endif
}

/// Waits for all products but the last kPending. Until then their sums and operands belong to them.
template <int kRows, int kPending = 0>
__device__ __forceinline__ void await_products([[maybe_unused]] float* sums) {
#if EVERKERNEL_SM90A
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
#pragma unroll
  for (int i = 0; kPending == 0 && i < kRows / 2; ++i) asm volatile("" : "+f"(sums[i])::"memory");
#endif
}

}  // namespace everkernel::detail
