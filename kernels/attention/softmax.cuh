// One warp's running attention over the leaves that it is given. It works on transposes, scores as tokens by heads
// and output as dimensions by heads, so that the cache is mma's large operand and a few heads fill the small one.
#pragma once

#include <kernels/attention/arguments.hpp>
#include <kernels/common/mma.cuh>

namespace everkernel::detail {

__device__ __forceinline__ float minus_infinity() { return __uint_as_float(0xFF800000); }

__device__ __forceinline__ float power_of_two(float exponent) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
  return exponent;
}

/// A lane follows heads 2 (lane % 4) and the next. Scores are in powers of two.
template <class T, int kBlocks>
struct RunningAttention {
  float output[kBlocks][4] = {};
  float peak[2] = {minus_infinity(), minus_infinity()};
  float weight[2] = {};  // Of this lane's tokens only.

  /// `queries` is this lane's B operands, `tokens` how many of the leaf's count.
  __device__ void add(const uint4* leaf, const uint2 (&queries)[kBlocks], int tokens, float scale, unsigned lane) {
    float scores[4] = {};
#pragma unroll
    for (int block = 0; block < kBlocks; ++block)
      mma<T>(scores, leaf[block * 32 + lane], queries[block].x, queries[block].y);

    float shrink[2];
#pragma unroll
    for (int head = 0; head < 2; ++head) {
      const float upper = static_cast<int>(lane / 4) < tokens ? scores[head] * scale : minus_infinity();
      const float lower = static_cast<int>(lane / 4) + 8 < tokens ? scores[head + 2] * scale : minus_infinity();
      const float highest =
          fmaxf(peak[head], across_lanes<4, 16>(fmaxf(upper, lower), [](float a, float b) { return fmaxf(a, b); }));
      shrink[head] = power_of_two(peak[head] - highest);
      scores[head] = power_of_two(upper - highest);
      scores[head + 2] = power_of_two(lower - highest);
      weight[head] = weight[head] * shrink[head] + scores[head] + scores[head + 2];
      peak[head] = highest;
    }
    const std::uint32_t first_eight = transpose(pack_pair<T>(scores[0], scores[1]));
    const std::uint32_t last_eight = transpose(pack_pair<T>(scores[2], scores[3]));

    // An unused slot may hold NaN, which a weight of zero would not remove.
    const auto mask = [&](int token) { return token + 1 < tokens ? 0xFFFFFFFFU : token < tokens ? 0xFFFFU : 0U; };
    const std::uint32_t first_mask = mask(lane % 4 * 2), last_mask = mask(lane % 4 * 2 + 8);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const uint4 values = leaf[(kBlocks + block) * 32 + lane];
#pragma unroll
      for (int i = 0; i < 4; ++i) output[block][i] *= shrink[i % 2];
      mma<T>(output[block], {values.x & first_mask, values.y & first_mask, values.z & last_mask, values.w & last_mask},
             first_eight, last_eight);
    }
  }
};

}  // namespace everkernel::detail
