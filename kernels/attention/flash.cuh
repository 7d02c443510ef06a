// One warp's running softmax of sixteen columns, between the two products. Here the queries are mma's large operand, so
// the weights come out of the first product in the form in which the second takes them.
#pragma once

#include <kernels/attention/leaves.cuh>

namespace everkernel::detail {

/// A lane follows columns lane / 4 and that plus 8. The warp sums kOutputBlocks blocks of the values.
template <class Variant, int kLeaves, int kOutputBlocks>
class FlashSoftmax {
  using T = typename Variant::Number;

  // Scores may pass the recorded peak by this much, which makes rescaling rare. A weight times a scale must fit fp16.
  static constexpr float kSlack = Variant::kCoded && kIsSame<T, Fp16> ? 0 : 8;
  // What a lane's weights of one step may add up to. bf16 has the range of a float, and the sums need some of it.
  static constexpr float kMostWeight = kIsSame<T, Fp16> ? 0x1p15F : 0x1p30F;

 public:
  /// They lie like mma's sums, eight tokens or dimensions after eight.
  using Scores = float[2 * kLeaves][4];
  using Sums = float[2 * kOutputBlocks][4];
  /// As A operands.
  using Weights = uint4[kLeaves];

  /// The queries are negated if the scale is negative.
  __device__ FlashSoftmax(const typename Variant::Arguments& arguments, unsigned lane)
      : scoring_(arguments, fabsf(arguments.operands.scale)), lane_(lane) {}

  /// For the second product to add to.
  __device__ Sums& sums() { return output_; }

  // A step goes through the next three in their order. `leaves` is read only for the scales of codes.

  /// Turns the products of queries and keys into scores, but for a factor.
  __device__ void correct(Scores& scores, const void* leaves) const {
#pragma unroll
    for (int i = 0; i < 8 * kLeaves; ++i) {
      float& score = scores[i / 4][i % 4];
      if constexpr (Variant::kCoded) {
        const Leaf<Variant> leaf = Leaf<Variant>(leaves, lane_).next(i / 8);
        score *= leaf.template scales<2>(false, i / 4 % 2 * 8 + lane_ % 4 * 2)[i % 2];
      }
      if constexpr (Variant::kCap) score = scoring_(score);
    }
  }

  /// Each column sees the tokens less than `window` before its own, which is so far `ahead` of this lane's first.
  static __device__ void mask(Scores& scores, int2 ahead, int window) {
#pragma unroll
    for (int i = 0; i < 8 * kLeaves; ++i) {
      const unsigned distance = (i / 2 % 2 == 0 ? ahead.x : ahead.y) - (i / 4 * 8 + i % 2);
      scores[i / 4][i % 4] = distance < static_cast<unsigned>(window) ? scores[i / 4][i % 4] : minus_infinity();
    }
  }

  /// Turns scores into weights.
  __device__ void weigh(Scores& scores, const void* leaves, Weights& weights) {
    raise_peaks(scores);
#pragma unroll
    for (int i = 0; i < 8 * kLeaves; ++i) {
      float& score = scores[i / 4][i % 4];
      weight_[i / 2 % 2] += score = weight_of(score, i / 2 % 2);
    }
    round(scores, leaves, weights);
  }

  /// A quicker way, for some leaves without codes: it keeps the peaks, and the scores. The weights add to `added`.
  template <int kFirst, int kEnd>
  __device__ void try_peaks(const Scores& scores, Weights& weights, float2& added) const {
#pragma unroll
    for (int i = 4 * kFirst; i < 4 * kEnd; ++i) {
      const int column = i % 2;
      const float left = weight_of(scores[i / 2][2 * column], column);
      const float right = weight_of(scores[i / 2][2 * column + 1], column);
      float& sum = column == 0 ? added.x : added.y;
      sum = i < 2 ? left + right : sum + (left + right);
      (&weights[i / 4].x)[i % 4] = pack_pair<T>(left, right);
    }
  }

  /// Whether the whole warp's weights were small enough. If not, they do not count, and the step needs `weigh`.
  __device__ bool accept(float2 added) {
    if (__any_sync(kAllLanes, fmaxf(added.x, added.y) > kMostWeight)) return false;
    weight_[0] += added.x;
    weight_[1] += added.y;
    return true;
  }

  /// Calls `emit(dimension, pair)` with this lane's pair of the eight results from that dimension on, for its first
  /// or second column. `sink` is a score.
  template <class Emit>
  __device__ void finish(int column, float sink, Emit emit) const {
    float weight = sum_across_lanes<1, 2>(weight_[column]);
    if constexpr (Variant::kSinks) weight += power_of_two(sink - peak_[column]);
    const float inverse = __fdividef(1, weight);
#pragma unroll
    for (int i = 0; i < 2 * kOutputBlocks; ++i) {
      emit(i * 8,
           pack_pair<typename Variant::Output>(output_[i][2 * column] * inverse, output_[i][2 * column + 1] * inverse));
    }
  }

  /// For a merge in the place of `finish`: the peak of this lane's first or second column, and its weight.
  __device__ float2 peak_and_weight(int column) const {
    return {peak_[column], sum_across_lanes<1, 2>(weight_[column])};
  }

 private:
  __device__ void raise_peaks(const Scores& scores) {
    float shrink[2];
#pragma unroll
    for (int column = 0; column < 2; ++column) {
      float left = scores[0][2 * column], right = scores[0][2 * column + 1];
#pragma unroll
      for (int i = 1; i < 2 * kLeaves; ++i)
        left = fmaxf(left, scores[i][2 * column]), right = fmaxf(right, scores[i][2 * column + 1]);
      const float highest = scaled(max_across_lanes<1, 2>(fmaxf(left, right)));
      const float peak = highest > peak_[column] + kSlack ? highest : peak_[column];
      shrink[column] = power_of_two(peak_[column] - peak);
      peak_[column] = peak, weight_[column] *= shrink[column];
    }
    if (!__any_sync(kAllLanes, shrink[0] != 1 || shrink[1] != 1)) return;
#pragma unroll
    for (int i = 0; i < 8 * kOutputBlocks; ++i) output_[i / 4][i % 4] *= shrink[i / 2 % 2];
  }

  __device__ float weight_of(float score, int column) const {
    return power_of_two(Variant::kCap ? score - peak_[column] : fmaf(score, scoring_.factor(), -peak_[column]));
  }

  __device__ void round(const Scores& exact, const void* leaves, Weights& weights) const {
#pragma unroll
    for (int i = 0; i < 4 * kLeaves; ++i) {
      float2 pair{exact[i / 2][i % 2 * 2], exact[i / 2][i % 2 * 2 + 1]};
      if constexpr (Variant::kCoded) {
        const auto scales =
            Leaf<Variant>(leaves, lane_).next(i / 4).template scales<2>(true, i / 2 % 2 * 8 + lane_ % 4 * 2);
        pair = {pair.x * scales[0], pair.y * scales[1]};
      }
      (&weights[i / 4].x)[i % 4] = pack_pair<T>(pair.x, pair.y);
    }
  }

  /// Without a cap, scaling waits until it can share an instruction with taking off the peak.
  __device__ float scaled(float score) const { return Variant::kCap ? score : scoring_(score); }

  Sums output_ = {};
  float peak_[2] = {kNoPeak, kNoPeak};
  float weight_[2] = {};  // Of this lane's tokens only.
  Scoring<Variant::kCap> scoring_;
  unsigned lane_;
};

}  // namespace everkernel::detail
