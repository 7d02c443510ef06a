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

  /// `queries` is this lane's B operands. `live` has a bit for each slot that holds a token, and `seen` for those that
  /// each of the lane's columns sees.
  template <int kStride>
  __device__ void add(const Leaf<Variant, kStride>& leaf, const uint2 (&queries)[kBlocks], std::uint32_t live,
                      const std::uint32_t (&seen)[2], const Scoring<Variant::kCap>& scoring, unsigned lane) {
    // Two sums halve the chain of dependent products.
    float products[2][4] = {};
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      mma<T>(products[block % 2], leaf.template keys<Operand::a>(block), queries[block].x, queries[block].y);
    }

    float scores[4], shrink[2];
    const auto slot = [&](int i) { return lane / 4 + i / 2 * 8; };
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float product = products[0][i] + products[1][i];
      if constexpr (Variant::kCoded) product *= leaf.template scales<1>(false, slot(i))[0];
      scores[i] = (seen[i % 2] >> slot(i) & 1) != 0 ? scoring(product) : minus_infinity();
    }
#pragma unroll
    for (int column = 0; column < 2; ++column) {
      const float highest = fmaxf(peak[column], max_across_lanes<4, 16>(fmaxf(scores[column], scores[column + 2])));
      shrink[column] = power_of_two(peak[column] - highest);
      scores[column] = power_of_two(scores[column] - highest);
      scores[column + 2] = power_of_two(scores[column + 2] - highest);
      weight[column] = weight[column] * shrink[column] + scores[column] + scores[column + 2];
      peak[column] = highest;
    }

    // An unused slot may hold NaN, which a weight of zero would not remove. Among codes only its scale can.
    std::uint32_t masks[2] = {~0U, ~0U};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if constexpr (Variant::kCoded) {
        const float scale = (live >> slot(2 * half) & 1) != 0 ? leaf.template scales<1>(true, slot(2 * half))[0] : 0;
        scores[2 * half] *= scale, scores[2 * half + 1] *= scale;
      } else {
        const std::uint32_t pair = live >> (lane % 4 * 2 + half * 8);
        masks[half] = (pair & 1) * 0xFFFF + (pair & 2) * 0x7FFF8000;
      }
    }
    const std::uint32_t first_eight = transpose(pack_pair<T>(scores[0], scores[1]));
    const std::uint32_t last_eight = transpose(pack_pair<T>(scores[2], scores[3]));
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const uint4 values = leaf.template values<Operand::a>(block);
#pragma unroll
      for (int i = 0; i < 4; ++i) output[block][i] *= shrink[i % 2];
      mma<T>(output[block], {values.x & masks[0], values.y & masks[0], values.z & masks[1], values.w & masks[1]},
             first_eight, last_eight);
    }
  }
};

}  // namespace everkernel::detail
