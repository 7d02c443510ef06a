// The two products of flash attention on sm_90a, for a team's 64 columns and a step's 128 tokens. The tensor cores read
// keys and values where they lie in the ring.
#pragma once

#include <kernels/attention/team_stages.cuh>
#include <kernels/common/wgmma.cuh>

#if EVERKERNEL_SM90A
namespace everkernel::detail {

/// A team's queries. All of them in shared memory would cost the ring a stage, so the last block stays in registers.
template <class Variant>
class TeamQueries {
  static constexpr int kVectorBytes = TeamStages<Variant>::kVectorBytes;

 public:
  static constexpr int kParkedBlocks = Variant::kBlocks - 1;
  /// Squares of 8 columns by one piece.
  using Parked = uint4[kTeamColumns / 8][2 * kParkedBlocks][8];

  TeamQueries() = default;

  /// Takes them from a slab, which has so many `columns` of both teams. The team must then fence and meet.
  __device__ TeamQueries(const void* slab, int columns, unsigned thread, Parked& parked) {
    const unsigned lane = thread % 32, column = thread % kTeamThreads / 32 * 16 + lane % 16;
    const Byte* vector =
        static_cast<const Byte*>(slab) + min(thread / 32 * 16 + lane % 16, columns - 1U) * kVectorBytes;
    // On a diagonal, which keeps both sides in different banks.
#pragma unroll
    for (unsigned i = 0; i < Variant::kBlocks; ++i) {
      const unsigned piece = i / 4 * 8 + (lane + lane / 16 * 4 + i % 4) % 8;
      if (piece < 2 * kParkedBlocks)
        parked[column / 8][piece][column % 8] = reinterpret_cast<const uint4*>(vector)[piece];
    }
    held_ = load_matrices<4, false>(shared_address(vector) + (2 * kParkedBlocks + lane / 16) * kPieceBytes);
  }

  /// ptxas gives away the registers of an operand that only wgmma reads, even if the loop's next round needs it. So
  /// each round makes a copy, with a zero that the compiler cannot see through.
  __device__ uint4 held(std::uint32_t zero) const {
    return {held_.x ^ zero, held_.y ^ zero, held_.z ^ zero, held_.w ^ zero};
  }

 private:
  uint4 held_;
};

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
