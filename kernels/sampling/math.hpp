// A logarithm, an exponential and a random generator that give the same bits on the host and on the device.
// Every product that feeds a sum is an explicit fused multiply-add, so no compiler has a choice about rounding.
#pragma once

#include <everkernel/portable.hpp>

#ifndef __CUDACC_RTC__
#include <bit>
#include <cmath>
#endif

namespace everkernel::detail::sampling {

#ifdef __CUDA_ARCH__
__device__ __forceinline__ std::uint32_t bits_of(float value) { return __float_as_uint(value); }
__device__ __forceinline__ float float_of(std::uint32_t bits) { return __uint_as_float(bits); }
__device__ __forceinline__ float multiply_add(float a, float b, float c) { return __fmaf_rn(a, b, c); }
__device__ __forceinline__ float multiply(float a, float b) { return __fmul_rn(a, b); }
#else
inline std::uint32_t bits_of(float value) { return std::bit_cast<std::uint32_t>(value); }
inline float float_of(std::uint32_t bits) { return std::bit_cast<float>(bits); }
inline float multiply_add(float a, float b, float c) { return std::fma(a, b, c); }
inline float multiply(float a, float b) { return a * b; }
#endif

inline constexpr float kLargestFloat = 0x1.fffffep127F;
inline constexpr std::uint32_t kMinusInfinityBits = 0xFF800000U;
inline constexpr float kLog2OfE = 1.44269504F;
inline constexpr float kLnOf2 = 0.693147181F;

template <class... Coefficients>
EVERKERNEL_PORTABLE float polynomial(float x, float highest, Coefficients... lower) {
  ((highest = multiply_add(highest, x, lower)), ...);
  return highest;
}

/// A number as (1 + fraction) * 2^exponent, with the first factor between sqrt(1/2) and sqrt(2).
struct Split {
  float fraction;
  float exponent;
};

EVERKERNEL_PORTABLE Split split(float value) {
  constexpr std::uint32_t kRootOfHalf = 0x3F3504F3;
  const std::uint32_t offset = bits_of(value) - kRootOfHalf;
  return {float_of((offset & 0x7FFFFFU) + kRootOfHalf) - 1,
          static_cast<float>(static_cast<std::int32_t>(offset) >> 23)};
}

/// Within 4e-7 of the result. Zero gives -127.
EVERKERNEL_PORTABLE float log2_of(Split value) {
  const float slope = polynomial(value.fraction, -0.14275974F, 0.232652575F, -0.249271825F, 0.287288874F, -0.360225171F,
                                 0.480916709F, -0.721352935F, 1.44269502F);
  return multiply_add(slope, value.fraction, value.exponent);
}

/// 2^(power + shift), within 2e-7 of the result, which must be a normal number.
EVERKERNEL_PORTABLE float exp2_of(float power, int shift) {
  // Adding this rounds to a whole number and leaves it in the low bits.
  constexpr float kRounder = 0x1.8p23F;
  const float rounded = power + kRounder;
  const float mantissa = polynomial(power - (rounded - kRounder), 0.000154531634F, 0.00133908633F, 0.00961808302F,
                                    0.0555035695F, 0.240226507F, 0.693147182F, 1.0F);
  return float_of(bits_of(mantissa) + ((bits_of(rounded) + shift) << 23));
}

/// Gumbel noise in base 2, as a pure function of seed, position and token. The token with the greatest sum of noise and
/// log2 of its weight is a draw in proportion to the weights.
class Noise {
 public:
  EVERKERNEL_PORTABLE Noise(std::uint64_t seed, std::int32_t position)
      : stream_(random(random(seed, 0), static_cast<std::uint32_t>(position))) {}

  /// Between -5 and 64.
  EVERKERNEL_PORTABLE float operator()(std::uint32_t token) const {
    const float uniform = multiply(static_cast<float>(random(stream_, token) | 1U), 0x1.fffffep-65F);
    // Winners come from the smallest values, whose digits 1 - uniform would lose.
    const Split rest = uniform < 0.25F ? Split{-uniform, 0} : split(1 - uniform);
    return -log2_of(split(-log2_of(rest)));
  }

 private:
  /// Number `counter` of the SplitMix64 sequence that starts at `key`.
  static EVERKERNEL_PORTABLE std::uint64_t random(std::uint64_t key, std::uint64_t counter) {
    std::uint64_t bits = key + (counter + 1) * 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return bits ^ bits >> 31;
  }

  std::uint64_t stream_;
};

}  // namespace everkernel::detail::sampling
