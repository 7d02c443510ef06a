// One warp's running attention of sixteen columns over whole stages. Here the queries are mma's large operand, so the
// weights come out of the first product in the form in which the second takes them.
#pragma once

#include <kernels/attention/leaves.cuh>

namespace everkernel::detail {

/// A lane follows columns lane / 4 and that plus 8. The warp sums kOutputBlocks blocks of the values.
template <class Variant, int kLeaves, int kOutputBlocks>
class FlashAttention {
  using T = typename Variant::Number;
  static constexpr int kBlocks = Variant::kBlocks;
  static constexpr int kLeafBytes = Variant::layout().leaf_bytes();

  // Scores may pass the recorded peak by this much, which makes rescaling rare. A weight times a scale must fit fp16.
  static constexpr float kSlack = Variant::kCoded && kIsSame<T, Fp16> ? 0 : 8;

 public:
  /// `queries` points to the numbers of this lane's columns, which are negated if the scale is negative.
  __device__ FlashAttention(const typename Variant::Arguments& arguments, const std::uint32_t* const (&queries)[2],
                            unsigned lane)
      : scoring_(arguments, fabsf(arguments.operands.scale)), lane_(lane) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const int at = block * 8 + lane % 4;
      queries_[block] = {queries[0][at], queries[1][at], queries[0][at + 4], queries[1][at + 4]};
    }
  }

  /// If `is_edge`, a column sees the tokens less than `window` before its own, which is `ahead` of the stage's first.
  __device__ void add(const Byte* stage, int first_block, bool is_edge, const int (&ahead)[2], unsigned window) {
    float scores[2 * kLeaves][4] = {};
    multiply_keys(stage, scores);
    if (is_edge) {
#pragma unroll
      for (int i = 0; i < 8 * kLeaves; ++i) {
        const unsigned distance = ahead[i / 2 % 2] - lane_ % 4 * 2 - (i / 4 * 8 + i % 2);
        if (distance >= window) scores[i / 4][i % 4] = minus_infinity();
      }
    }
    follow_peaks(scores);
#pragma unroll
    for (int leaf = 0; leaf < kLeaves; ++leaf) {
      const Leaf<Variant> from(stage + leaf * kLeafBytes, lane_);
      const uint2 first = weigh(from, 0, scores[2 * leaf]), second = weigh(from, 8, scores[2 * leaf + 1]);
#pragma unroll
      for (int block = 0; block < kOutputBlocks; ++block) {
        const uint4 values = from.template values<Operand::b>(first_block + block);
        mma<T>(output_[2 * block], {first.x, first.y, second.x, second.y}, values.x, values.y);
        mma<T>(output_[2 * block + 1], {first.x, first.y, second.x, second.y}, values.z, values.w);
      }
    }
  }

  /// Calls `emit(dimension, pair)` with the results of this lane's first or second column. `sink` is a score.
  template <class Emit>
  __device__ void finish(int column, float sink, Emit emit) const {
    float weight = sum_across_lanes<1, 2>(weight_[column]);
    if constexpr (Variant::kSinks) weight += power_of_two(sink - peak_[column]);
    const float inverse = __fdividef(1, weight);
#pragma unroll
    for (int i = 0; i < 2 * kOutputBlocks; ++i) {
      emit(i * 8 + lane_ % 4 * 2,
           pack_pair<typename Variant::Output>(output_[i][2 * column] * inverse, output_[i][2 * column + 1] * inverse));
    }
  }

 private:
  /// Without a cap, scaling waits until it can share an instruction with taking off the peak.
  __device__ float scaled(float score) const { return Variant::kCap ? score : scoring_(score); }

  __device__ void multiply_keys(const Byte* stage, float (&scores)[2 * kLeaves][4]) const {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
      for (int leaf = 0; leaf < kLeaves; ++leaf) {
        const uint4 keys = Leaf<Variant>(stage + leaf * kLeafBytes, lane_).template keys<Operand::b>(block);
        mma<T>(scores[2 * leaf], queries_[block], keys.x, keys.y);
        mma<T>(scores[2 * leaf + 1], queries_[block], keys.z, keys.w);
      }
    }
#pragma unroll
    for (int i = 0; i < 8 * kLeaves; ++i) {
      float& score = scores[i / 4][i % 4];
      if constexpr (Variant::kCoded) {
        const Leaf<Variant> leaf(stage + i / 8 * kLeafBytes, lane_);
        score *= leaf.template scales<2>(false, i / 4 % 2 * 8 + lane_ % 4 * 2)[i % 2];
      }
      if constexpr (Variant::kCap) score = scoring_(score);
    }
  }

  __device__ void follow_peaks(const float (&scores)[2 * kLeaves][4]) {
    float highest[2];
#pragma unroll
    for (int column = 0; column < 2; ++column) {
      highest[column] = fmaxf(scores[0][2 * column], scores[0][2 * column + 1]);
#pragma unroll
      for (int i = 1; i < 2 * kLeaves; ++i) {
        highest[column] = fmaxf(highest[column], fmaxf(scores[i][2 * column], scores[i][2 * column + 1]));
      }
      highest[column] = scaled(highest[column]);
    }
    if (!__any_sync(kAllLanes, highest[0] > peak_[0] + kSlack || highest[1] > peak_[1] + kSlack)) return;
#pragma unroll
    for (int column = 0; column < 2; ++column) {
      const float peak = fmaxf(peak_[column], max_across_lanes<1, 2>(highest[column]));
      const float shrink = power_of_two(peak_[column] - peak);
      peak_[column] = peak, weight_[column] *= shrink;
#pragma unroll
      for (int i = 0; i < 4 * kOutputBlocks; ++i) output_[i / 2][2 * column + i % 2] *= shrink;
    }
  }

  /// The weights of eight tokens, as half an A operand.
  __device__ uint2 weigh(const Leaf<Variant>& leaf, int first_slot, const float (&scores)[4]) {
    float weights[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      weights[i] = power_of_two(scaled(scores[i]) - peak_[i / 2]);
      weight_[i / 2] += weights[i];
      if constexpr (Variant::kCoded) weights[i] *= leaf.template scales<2>(true, first_slot + lane_ % 4 * 2)[i % 2];
    }
    return {pack_pair<T>(weights[0], weights[1]), pack_pair<T>(weights[2], weights[3])};
  }

  uint4 queries_[kBlocks];
  float output_[2 * kOutputBlocks][4] = {};
  float peak_[2] = {kNoPeak, kNoPeak};
  float weight_[2] = {};  // Of this lane's tokens only.
  Scoring<Variant::kCap> scoring_;
  unsigned lane_;
};

}  // namespace everkernel::detail
