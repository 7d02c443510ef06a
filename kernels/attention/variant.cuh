// What an attention task is compiled for, and the parts that its device code shares.
#pragma once

#include <everkernel/streaming.cuh>

#include <device/traits.hpp>
#include <kernels/attention/arguments.hpp>
#include <kernels/common/activations.cuh>
#include <kernels/common/mma.cuh>
#include <kernels/common/tiled.hpp>

namespace everkernel::detail {

inline constexpr float kLog2E = 1.44269504F;
/// Below every score, and finite, so that a column that has seen no token yet makes no NaN.
inline constexpr float kNoPeak = -3e38F;

__device__ __forceinline__ float minus_infinity() { return __uint_as_float(0xFF800000); }

__device__ __forceinline__ float power_of_two(float exponent) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
  return exponent;
}

template <int kFirst, int kLast>
__device__ __forceinline__ float max_across_lanes(float value) {
  return across_lanes<kFirst, kLast>(value, [](float a, float b) { return fmaxf(a, b); });
}

/// The sum over this lane and those before it.
__device__ __forceinline__ int sum_up_to_lane(int value, int lane) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const int before = __shfl_up_sync(kAllLanes, value, step);
    if (lane >= step) value += before;
  }
  return value;
}

__device__ constexpr int power_of_two_from(int value) {
  return value <= 1 ? 1 : 2 * power_of_two_from((value + 1) / 2);
}

template <class OutputType, int kHeadCount, int kKvHeadCount, int kDimensions, int kPageSize, int kCacheType,
          int kFeatures>
struct AttentionVariant {
  static constexpr int kHeads = kHeadCount;
  static constexpr int kKvHeads = kKvHeadCount;
  static constexpr int kHeadDim = kDimensions;
  static constexpr KvType kType = static_cast<KvType>(kCacheType);
  static constexpr bool kCoded = kType == KvType::fp8 || kType == KvType::int8;
  static constexpr int kBlocks = ceil_div(kHeadDim, kBlockSide);

  /// Whether the prefill uses wgmma. Codes must pass through registers, and its shapes suit heads of 64 and 128.
  static constexpr bool kSuitsTeams = EVERKERNEL_SM90A && !kCoded && (kBlocks == 4 || kBlocks == 8);

  static constexpr bool kNorm = (kFeatures & kNormFeature) != 0;
  static constexpr bool kSinks = (kFeatures & kSinksFeature) != 0;
  static constexpr bool kCap = (kFeatures & kCapFeature) != 0;
  static constexpr bool kTree = (kFeatures & kTreeFeature) != 0;
  static constexpr bool kBothWays = (kFeatures & kBothWaysFeature) != 0;

  using Arguments = Conditional<(kFeatures & kRareFeatures) != 0, RareAttentionArguments, AttentionArguments>;
  using Output = OutputType;
  /// What the tensor cores multiply.
  using Number = Conditional<kCoded, Output, Conditional<kType == KvType::fp16, Fp16, Bf16>>;

  static __device__ constexpr CacheLayout layout() { return {kHeads, kKvHeads, kHeadDim, kPageSize, kType}; }

  static constexpr int kStageLeaves = stage_leaves({kHeads, kKvHeads, kHeadDim, kPageSize, kType});

  static __device__ int page_of(const AttentionOperands& operands, AttentionRow token) {
    return operands.page_table[token.first_page + static_cast<unsigned>(token.position) / kPageSize];
  }
};

/// Where one head of one row lies in the output, plain or tiled. Either way, pairs of columns stay together.
template <class Variant>
class OutputHead {
 public:
  __device__ OutputHead(const AttentionOperands& operands, unsigned row, unsigned head)
      : first_column_(head * Variant::kHeadDim) {
    const bool is_tiled = operands.tiled_output;
    const int rows = operands.rows.size();
    first_ = is_tiled ? tiled_index(row, 0, rows) : row * Variant::kHeads * Variant::kHeadDim;
    next_pair_ = is_tiled ? tiled_index(0, 2, rows) : 2;
    next_eight_ = is_tiled ? tiled_index(0, 8, rows) : 8;
    next_tile_ = is_tiled ? tiled_index(0, kTiledColumns, rows) : kTiledColumns;
    if (Variant::kHeadDim % kTiledColumns == 0) first_ = index(0), first_column_ = 0;
  }

  __device__ unsigned index(unsigned dimension) const {
    const unsigned column = first_column_ + dimension;
    return first_ + column / kTiledColumns * next_tile_ + column % kTiledColumns / 8 * next_eight_ +
           column % 8 / 2 * next_pair_ + column % 2;
  }

 private:
  unsigned first_column_;
  unsigned first_;
  unsigned next_pair_;
  unsigned next_eight_;
  unsigned next_tile_;
};

/// The heads that one item covers.
template <class Variant, int kMostHeads>
struct Bundle {
  static constexpr int kGroup = Variant::kHeads / Variant::kKvHeads;
  static constexpr unsigned kPerKvHead = ceil_div(kGroup, kMostHeads);

  unsigned index;

  __device__ int kv_head() const { return index / kPerKvHead; }
  __device__ int first_head() const { return kv_head() * kGroup + index % kPerKvHead * kMostHeads; }
  __device__ int heads() const { return min(kMostHeads, kGroup - static_cast<int>(index % kPerKvHead) * kMostHeads); }
};

/// The prefill looks for peaks before it scales, so its queries take the scale's sign.
__device__ __forceinline__ float query_sign(const AttentionOperands& operands) { return operands.scale < 0 ? -1 : 1; }

/// Turns the product of a query and a key into a score, in powers of two.
template <bool kCap>
class Scoring {
 public:
  template <class Arguments>
  __device__ Scoring(const Arguments& arguments, float scale) : factor_(scale * kLog2E) {
    if constexpr (kCap) factor_ *= __fdividef(2, arguments.soft_cap), cap_ = arguments.soft_cap * kLog2E;
  }

  __device__ float operator()(float product) const {
    if constexpr (!kCap) return product * factor_;
    // tanh.approx has 11 bits, which the cap would magnify. Near zero this form cancels, so a series takes over.
    const float exponent = product * factor_, x = exponent * (0.5F / kLog2E);
    const float series = x + x * x * x * fmaf(x * x, 2.0F / 15, -1.0F / 3);
    return cap_ * (fabsf(x) < 0.125F ? series : 1 - __fdividef(2, power_of_two(exponent) + 1));
  }

  /// All that there is to it without a cap.
  __device__ float factor() const { return factor_; }

 private:
  float factor_;
  float cap_ = 0;
};

}  // namespace everkernel::detail
