// The two products of flash attention on sm_90a, for a team's 64 columns and a step's 128 tokens. The tensor cores read
// keys and values where they lie in the ring.
#pragma once

#include <kernels/attention/team_queries.cuh>
#include <kernels/common/wgmma.cuh>

#if EVERKERNEL_SM90A
namespace everkernel::detail {

/// From a product's start until it has been awaited there may be no branch: ptxas would reuse its registers too early.
template <class Variant>
class TeamProducts {
  using Stages = TeamStages<Variant>;
  using Queries = TeamQueries<Variant>;
  using T = typename Variant::Number;

  /// From eight tokens to the next.
  static constexpr int kEightBytes = 8 * Stages::kVectorBytes;

 public:
  /// An address in shared memory as a descriptor has it.
  class Place {
   public:
    __device__ explicit Place(const void* address) : sixteens_(uniform(shared_address(address) / 16 % (1 << 14))) {}

    /// The strides, in bytes, go from one square of 8 x 8 to the next: along what is summed over, and across it.
    __device__ std::uint64_t describe(int offset, int inner_stride, int outer_stride) const {
      return static_cast<std::uint64_t>(outer_stride / 16) << 32 |
             (sixteens_ + (offset / 16 + (inner_stride / 16 << 16)));
    }

   private:
    std::uint32_t sixteens_;
  };

  /// Waits for all groups but the last kPending, which do not touch these patches.
  template <int kPending = 0, int kPatches>
  static __device__ void await(float (&patches)[kPatches][4]) {
    await_products<8 * kPatches, kPending>(patches[0]);
    if constexpr (kPending > 0) pin(patches);
  }

  /// These keep the compiler from moving other uses of the registers in among the products.
  static __device__ void pin(uint4& words) {
    asm volatile("" : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w));
  }
  template <int kPatches>
  static __device__ void pin(float (&patches)[kPatches][4]) {
#pragma unroll
    for (int i = 0; i < 4 * kPatches; ++i) asm volatile("" : "+f"(patches[i / 4][i % 4])::"memory");
  }

  static __device__ void start_keys(Place keys, Place queries, uint4 held, float (&scores)[2 * kStepLeaves][4]) {
    constexpr int kRows = kStepTokens;
    float* sums = scores[0];
#pragma unroll
    for (int block = 0; block < Variant::kBlocks; ++block) {
      const int offset = 2 * block * kPieceStride;
      const std::uint64_t a = queries.describe(offset, kPieceStride, 2 * Queries::kParkedBlocks * kPieceStride);
      const std::uint64_t b = keys.describe(offset, kPieceStride, kEightBytes);
      if (block == 0) {
        EVERKERNEL_WGMMA(128, "%64, %65, 0, 1, 1, 0, 0", "l"(a), "l"(b));
      }
      if (block > 0 && block < Queries::kParkedBlocks) wgmma<T, kRows>(sums, a, b);
      if (block == Queries::kParkedBlocks) wgmma<T, kRows>(sums, held, b);
    }
  }

  template <int kFirst, int kEnd>
  static __device__ void start_values(Place values, const uint4 (&weights)[kStepLeaves],
                                      float (&patches)[2 * Variant::kBlocks][4]) {
    constexpr int kRows = Variant::kBlocks * kBlockSide;
    float* sums = patches[0];
#pragma unroll
    for (int leaf = kFirst; leaf < kEnd; ++leaf) {
      const uint4 a = weights[leaf];
      const std::uint64_t b = values.describe(2 * leaf * kEightBytes, kEightBytes, kPieceStride);
      EVERKERNEL_WGMMA(64, "{%32,%33,%34,%35}, %36, 1, 1, 1, 1", "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
      EVERKERNEL_WGMMA(128, "{%64,%65,%66,%67}, %68, 1, 1, 1, 1", "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
    }
  }
};

}  // namespace everkernel::detail
#endif
