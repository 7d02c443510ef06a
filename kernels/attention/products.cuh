// The two products of flash attention, for a warp's 16 columns and a stage of kLeaves leaves. Sums lie like mma's,
// eight tokens or dimensions after eight.
#pragma once

#include <kernels/attention/leaves.cuh>

namespace everkernel::detail {

/// A lane's share of the queries, as A operands. Some of a large head's stay in shared memory, to spare registers.
template <int kBlocks>
class FlashQueries {
 public:
  static constexpr int kHeld = kBlocks <= 4 ? kBlocks : larger(2, kBlocks - 6);

  struct Shared {
    uint4 words[larger(1, (kBlocks - kHeld) * kStreamingThreads)];
  };

  /// `columns` points to the numbers of this lane's two columns.
  __device__ FlashQueries(const std::uint32_t* const (&columns)[2], unsigned thread, Shared& shared)
      : parked_(shared.words + thread) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const int at = block * 8 + thread % 4;
      const uint4 words{columns[0][at], columns[1][at], columns[0][at + 4], columns[1][at + 4]};
      (block < kHeld ? held_[block] : parked_[(block - kHeld) * kStreamingThreads]) = words;
    }
  }

  __device__ uint4 operator[](int block) const {
    return block < kHeld ? held_[block] : parked_[(block - kHeld) * kStreamingThreads];
  }

 private:
  uint4 held_[kHeld];
  uint4* parked_;
};

/// Each warp loads the leaves into registers for itself.
template <class Variant, int kLeaves, int kOutputBlocks>
struct WarpProducts {
  using T = typename Variant::Number;
  /// The warps that must make the same calls.
  static constexpr int kWarps = 1;

  static __device__ void keys(const Stage& stage, const FlashQueries<Variant::kBlocks>& queries, unsigned lane,
                              float (&sums)[2 * kLeaves][4]) {
#pragma unroll
    for (int i = 0; i < 8 * kLeaves; ++i) sums[i / 4][i % 4] = 0;
#pragma unroll
    for (int block = 0; block < Variant::kBlocks; ++block) {
      const uint4 query = queries[block];
#pragma unroll
      for (int leaf = 0; leaf < kLeaves; ++leaf) {
        const uint4 keys = Leaf<Variant>(stage.data, lane).next(leaf).template keys<Operand::b>(block);
        mma<T>(sums[2 * leaf], query, keys.x, keys.y);
        mma<T>(sums[2 * leaf + 1], query, keys.z, keys.w);
      }
    }
  }

  static __device__ void add_values(const void* stage, int first_block, const uint4 (&weights)[kLeaves], unsigned lane,
                                    float (&sums)[2 * kOutputBlocks][4]) {
#pragma unroll
    for (int i = 0; i < kLeaves * kOutputBlocks; ++i) {
      const int leaf = i / kOutputBlocks, block = i % kOutputBlocks;
      const uint4 values = Leaf<Variant>(stage, lane).next(leaf).template values<Operand::b>(first_block + block);
      mma<T>(sums[2 * block], weights[leaf], values.x, values.y);
      mma<T>(sums[2 * block + 1], weights[leaf], values.z, values.w);
    }
  }
};

#if EVERKERNEL_SM90A
#define EVERKERNEL_PATCH(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define EVERKERNEL_PATCHES(i) \
  EVERKERNEL_PATCH(i), EVERKERNEL_PATCH(i + 1), EVERKERNEL_PATCH(i + 2), EVERKERNEL_PATCH(i + 3)
#define EVERKERNEL_FACTORS "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "n"(kAdds ? 1 : 0), "n"(kTransposed ? 1 : 0)
#define EVERKERNEL_PRODUCT(types)                                                                                    \
  if constexpr (kWidth == 32) {                                                                                      \
    asm volatile("wgmma.mma_async.sync.aligned.m64n32k16.f32." types                                                 \
                 " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15}, {%16,%17,%18,%19}, %20, %21, 1, 1, %22;" \
                 : EVERKERNEL_PATCHES(0)                                                                             \
                 : EVERKERNEL_FACTORS);                                                                              \
  } else {                                                                                                           \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." types                                                 \
                 " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%" \
                 "26,%27,%28,%29,%30,%31}, {%32,%33,%34,%35}, %36, %37, 1, 1, %38;"                                  \
                 : EVERKERNEL_PATCHES(0), EVERKERNEL_PATCHES(4)                                                      \
                 : EVERKERNEL_FACTORS);                                                                              \
  }

/// Four warps together, with the tensor cores reading the leaves where they lie.
template <class Variant, int kLeaves, int kOutputBlocks>
class WarpgroupProducts {
  static constexpr int kHalfBytes = Variant::layout().half_bytes();

 public:
  static constexpr int kWarps = 4;

  static __device__ void keys(const Stage& stage, const FlashQueries<Variant::kBlocks>& queries, unsigned /*lane*/,
                              float (&sums)[2 * kLeaves][4]) {
    // ptxas gives away the registers of an operand that only wgmma reads, even if the loop's next round needs it. So
    // each round makes copies, with the stage's note as a zero that the compiler cannot see through.
    uint4 copies[Variant::kBlocks];
#pragma unroll
    for (int block = 0; block < Variant::kBlocks; ++block) {
      const auto [x, y, z, w] = queries[block];
      const std::uint32_t zero = block < queries.kHeld ? stage.note : 0;
      pin(copies[block] = {x ^ zero, y ^ zero, z ^ zero, w ^ zero});
    }
    const std::uint32_t first = begin(stage.data, sums);
    start<16 * kLeaves, false, false>(sums, copies[0], describe(first, 0, kPieceStride, kHalfBytes));
#pragma unroll
    for (int block = 1; block < Variant::kBlocks; ++block) {
      start<16 * kLeaves, true, false>(sums, copies[block],
                                       describe(first, 2 * block * kPieceStride, kPieceStride, kHalfBytes));
    }
    end(sums);
  }

  static __device__ void add_values(const void* stage, int /*first_block*/, uint4 (&weights)[kLeaves],
                                    unsigned /*lane*/, float (&sums)[2 * kOutputBlocks][4]) {
#pragma unroll
    for (uint4& words : weights) pin(words);
    const std::uint32_t first = begin(stage, sums);
#pragma unroll
    for (int i = 0; i < kLeaves * kOutputBlocks; i += 4) {
      const int leaf = i / kOutputBlocks, block = i % kOutputBlocks;
      const int offset = Variant::layout().vector(true, leaf * kLeafTokens) + 2 * block * kPieceStride;
      start<64, true, true>(&sums[2 * block], weights[leaf], describe(first, offset, kHalfBytes, kPieceStride));
    }
    end(sums);
  }

 private:
  /// These keep the compiler from moving other uses of the registers in among the products.
  static __device__ void pin(uint4& words) {
    asm volatile("" : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w));
  }
  template <int kPatches>
  static __device__ void pin(float (&sums)[kPatches][4]) {
#pragma unroll
    for (int i = 0; i < kPatches; ++i) asm volatile("" : EVERKERNEL_PATCH(i)::"memory");
  }

  /// Returns the stage's address as a descriptor has it.
  template <int kPatches>
  static __device__ std::uint32_t begin(const void* stage, float (&sums)[kPatches][4]) {
    pin(sums);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    return shared_address(stage) / 16 % (1 << 14);
  }

  template <int kPatches>
  static __device__ void end(float (&sums)[kPatches][4]) {
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
    pin(sums);
  }

  /// The strides, in bytes, go from one square of 8 x 8 to the next: along what is summed over, and along the sums.
  static __device__ std::uint64_t describe(std::uint32_t first, int offset, int inner_stride, int outer_stride) {
    return static_cast<std::uint64_t>(outer_stride / 16) << 32 | (first + offset / 16 + (inner_stride / 16 << 16));
  }

  template <int kWidth, bool kAdds, bool kTransposed>
  static __device__ void start(float (*sums)[4], uint4 a, std::uint64_t b) {
    if constexpr (kIsSame<typename Variant::Number, Bf16>) {
      EVERKERNEL_PRODUCT("bf16.bf16")
    } else {
      EVERKERNEL_PRODUCT("f16.f16")
    }
  }
};
#undef EVERKERNEL_PRODUCT
#undef EVERKERNEL_FACTORS
#undef EVERKERNEL_PATCHES
#undef EVERKERNEL_PATCH

/// Codes must pass through registers, and wgmma's shapes here suit heads of 64 and 128.
template <class Variant, int kLeaves, int kOutputBlocks>
using FlashProducts =
    Conditional<!Variant::kCoded && (Variant::kBlocks == 4 || Variant::kBlocks == 8),
                WarpgroupProducts<Variant, kLeaves, kOutputBlocks>, WarpProducts<Variant, kLeaves, kOutputBlocks>>;
#else
template <class Variant, int kLeaves, int kOutputBlocks>
using FlashProducts = WarpProducts<Variant, kLeaves, kOutputBlocks>;
#endif

}  // namespace everkernel::detail
