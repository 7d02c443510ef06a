// One warp's running attention of sixteen columns over whole stages. Here the queries are mma's large operand, so the
// weights come out of the first product in the form in which the second takes them.
#pragma once

#include <kernels/attention/products.cuh>

namespace everkernel::detail {

/// Two warpgroups that multiply at the same time, and then take exponentials at the same time, leave each unit idle
/// half the time. So they take turns at the exponentials, once for each stage. Single warps interleave the two by
/// themselves.
template <bool kEnforced>
struct Turn {
  bool is_second;
  bool is_first_stage;
  bool is_last_stage;

  __device__ void take() const {
    if (kEnforced && is_second) asm volatile("bar.sync 5, %0;" ::"n"(kStreamingThreads) : "memory");
    if (kEnforced && !is_second && !is_first_stage) asm volatile("bar.sync 4, %0;" ::"n"(kStreamingThreads) : "memory");
  }

  /// `sum`, of the exponentials, is never negative. Testing it keeps the compiler from giving the turn before them.
  __device__ void give(float sum = 0) const {
    if (!kEnforced || __any_sync(kAllLanes, sum < 0)) return;
    if (!is_second) asm volatile("bar.arrive 5, %0;" ::"n"(kStreamingThreads) : "memory");
    if (is_second && !is_last_stage) asm volatile("bar.arrive 4, %0;" ::"n"(kStreamingThreads) : "memory");
  }
};

/// A lane follows columns lane / 4 and that plus 8. The warp sums kOutputBlocks blocks of the values.
template <class Variant, int kLeaves, int kOutputBlocks>
class FlashAttention {
  using T = typename Variant::Number;
  static constexpr int kBlocks = Variant::kBlocks;

  // Scores may pass the recorded peak by this much, which makes rescaling rare. A weight times a scale must fit fp16.
  static constexpr float kSlack = Variant::kCoded && kIsSame<T, Fp16> ? 0 : 8;

 public:
  using Products = FlashProducts<Variant, kLeaves, kOutputBlocks>;
  using Turn = detail::Turn<(Products::kWarps > 1)>;

  /// The queries are negated if the scale is negative.
  __device__ FlashAttention(const typename Variant::Arguments& arguments, const FlashQueries<kBlocks>& queries,
                            unsigned lane)
      : queries_(queries), scoring_(arguments, fabsf(arguments.operands.scale)), lane_(lane) {}

  /// If `is_edge`, column i sees the tokens less than `window` before its own, which is `ahead(i)` of the stage's
  /// first.
  template <class Ahead>
  __device__ void add(const Stage& stage, Turn turn, int first_block, bool is_edge, const int& window, Ahead ahead) {
    float scores[2 * kLeaves][4];
    multiply_keys(stage, scores);
    if (is_edge) {
      const unsigned distances[2] = {ahead(0) - lane_ % 4 * 2, ahead(1) - lane_ % 4 * 2};
#pragma unroll
      for (int i = 0; i < 8 * kLeaves; ++i) {
        const unsigned distance = distances[i / 2 % 2] - (i / 4 * 8 + i % 2);
        if (distance >= static_cast<unsigned>(window)) scores[i / 4][i % 4] = minus_infinity();
      }
    }
    follow_peaks(scores);
    turn.take();
    // Keeps the exponentials behind that.
    asm volatile("" : "+f"(peak_[0]), "+f"(peak_[1]));
    uint4 weights[kLeaves];
#pragma unroll
    for (int leaf = 0; leaf < kLeaves; ++leaf) {
      const Leaf<Variant> from = Leaf<Variant>(stage.data, lane_).next(leaf);
      const uint2 first = weigh(from, 0, scores[2 * leaf]), second = weigh(from, 8, scores[2 * leaf + 1]);
      weights[leaf] = {first.x, first.y, second.x, second.y};
    }
    turn.give(weight_[0] + weight_[1]);
    Products::add_values(stage.data, first_block, weights, lane_, output_);
  }

  /// Calls `emit(dimension, pair)` with the results of this lane's first or second column. `sink` is a score.
  template <class Emit>
  __device__ void finish(int column, float sink, Emit emit) const {
    float weight = sum_across_lanes<1, 2>(weight_[column]);
    if constexpr (Variant::kSinks) weight += power_of_two(sink - peak_[column]);
    const float inverse = __fdividef(1, weight);
#pragma unroll
    for (int i = 0; i < 2 * kOutputBlocks; ++i) {
      emit(i * 8 | lane_ % 4 * 2,
           pack_pair<typename Variant::Output>(output_[i][2 * column] * inverse, output_[i][2 * column + 1] * inverse));
    }
  }

 private:
  /// Without a cap, scaling waits until it can share an instruction with taking off the peak.
  __device__ float scaled(float score) const { return Variant::kCap ? score : scoring_(score); }

  __device__ void multiply_keys(const Stage& stage, float (&scores)[2 * kLeaves][4]) {
    Products::keys(stage, queries_, lane_, scores);
#pragma unroll
    for (int i = 0; i < 8 * kLeaves; ++i) {
      float& score = scores[i / 4][i % 4];
      if constexpr (Variant::kCoded) {
        const Leaf<Variant> leaf = Leaf<Variant>(stage.data, lane_).next(i / 8);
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

  FlashQueries<kBlocks> queries_;
  float output_[2 * kOutputBlocks][4] = {};
  float peak_[2] = {kNoPeak, kNoPeak};
  float weight_[2] = {};  // Of this lane's tokens only.
  Scoring<Variant::kCap> scoring_;
  unsigned lane_;
};

}  // namespace everkernel::detail
