// One warp's running attention of eight columns over the leaves that it is given. It works on transposes, scores as
// tokens by columns and output as dimensions by columns, so that the cache is mma's large operand.
#pragma once

#include <kernels/attention/leaves.cuh>

namespace everkernel::detail {

/// A lane follows columns 2 (lane % 4) and the next. Scores are in powers of two.
template <class Variant>
struct RunningAttention {
  using T = typename Variant::Number;
  static constexpr int kBlocks = Variant::kBlocks;

  float output[kBlocks][4] = {};
  float peak[2] = {kNoPeak, kNoPeak};
  float weight[2] = {};  // Of this lane's tokens only.

  /// `queries` is this lane's B operands. `live` has a bit for each slot of the kLeaves that holds a token, and `seen`
  /// for those that each of the lane's columns sees.
  template <int kLeaves, int kStride>
  __device__ void add(const Leaf<Variant, kStride>& leaves, const uint2 (&queries)[kBlocks], std::uint32_t live,
                      const std::uint32_t (&seen)[2], const Scoring<Variant::kCap>& scoring, unsigned lane) {
    float scores[kLeaves][4];
#pragma unroll
    for (int leaf = 0; leaf < kLeaves; ++leaf) {
      multiply_keys(leaves.next(leaf), queries, lane, scores[leaf]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const bool is_seen = (seen[i % 2] >> lane / 4 & 1U << (leaf * kLeafTokens + i / 2 * 8)) != 0;
        scores[leaf][i] = is_seen ? scoring(scores[leaf][i]) : minus_infinity();
      }
    }
#pragma unroll
    for (int column = 0; column < 2; ++column) {
      float highest = peak[column];
#pragma unroll
      for (int i = 0; i < 2 * kLeaves; ++i) highest = fmaxf(highest, scores[i / 2][i % 2 * 2 + column]);
      highest = max_across_lanes<4, 16>(highest);
      const float shrink = power_of_two(peak[column] - highest);
      peak[column] = highest, weight[column] *= shrink;
#pragma unroll
      for (int i = 0; i < 2 * kLeaves; ++i) {
        float& score = scores[i / 2][i % 2 * 2 + column];
        weight[column] += score = power_of_two(score - highest);
      }
#pragma unroll
      for (int i = 0; i < 2 * kBlocks; ++i) output[i / 2][i % 2 * 2 + column] *= shrink;
    }
#pragma unroll
    for (int leaf = 0; leaf < kLeaves; ++leaf)
      add_values(leaves.next(leaf), scores[leaf], live >> leaf * kLeafTokens, lane);
  }

 private:
  template <int kStride>
  static __device__ void multiply_keys(const Leaf<Variant, kStride>& leaf, const uint2 (&queries)[kBlocks],
                                       unsigned lane, float (&products)[4]) {
    // Two sums halve the chain of dependent products.
    float sums[2][4] = {};
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      mma<T>(sums[block % 2], leaf.template keys<Operand::a>(block), queries[block].x, queries[block].y);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      products[i] = sums[0][i] + sums[1][i];
      if constexpr (Variant::kCoded) products[i] *= leaf.template scales<1>(false, lane / 4 + i / 2 * 8)[0];
    }
  }

  template <int kStride>
  __device__ void add_values(const Leaf<Variant, kStride>& leaf, const float (&weights)[4], std::uint32_t live,
                             unsigned lane) {
    // An unused slot may hold NaN, which a weight of zero would not remove. Among codes only its scale can.
    std::uint32_t masks[2] = {~0U, ~0U}, operands[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float scale = 1;
      if constexpr (Variant::kCoded) {
        const int slot = lane / 4 + half * 8;
        scale = (live >> slot & 1) != 0 ? leaf.template scales<1>(true, slot)[0] : 0;
      } else {
        const std::uint32_t pair = live >> (lane % 4 * 2 + half * 8);
        masks[half] = (pair & 1) * 0xFFFF + (pair & 2) * 0x7FFF8000;
      }
      operands[half] = transpose(pack_pair<T>(weights[2 * half] * scale, weights[2 * half + 1] * scale));
    }
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const uint4 values = leaf.template values<Operand::a>(block);
      mma<T>(output[block], {values.x & masks[0], values.y & masks[0], values.z & masks[1], values.w & masks[1]},
             operands[0], operands[1]);
    }
  }
};

}  // namespace everkernel::detail
