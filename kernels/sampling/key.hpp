// A token and its score as one integer, so that every search in sampling is a comparison of distinct numbers.
#pragma once

#include <everkernel/sampling_row.hpp>

#include <kernels/sampling/math.hpp>

namespace everkernel::detail::sampling {

/// Greater for a greater score, and among equal scores for a lower id. Zero stands for no token.
using Key = std::uint64_t;

inline constexpr int kTokenBits = 24;
inline constexpr int kKeyBits = 32 + kTokenBits;
inline constexpr Key kTokenMask = (Key{1} << kTokenBits) - 1;
/// Every token's key is at least this.
inline constexpr Key kLowestKey = Key{1} << kTokenBits;
/// The key of NaN and +infinity. It beats all others, so the search for the best token finds it at no extra cost.
inline constexpr Key kNotFinite = (Key{1} << kKeyBits) - 1;

EVERKERNEL_PORTABLE Key make_key(float score, std::uint32_t token) {
  const std::uint32_t bits = bits_of(score + 0.0F);  // -0 ties with 0.
  const std::uint32_t ordered = bits >> 31 != 0 ? ~bits : bits | 0x80000000U;
  const Key key = Key{ordered} << kTokenBits | (token ^ kTokenMask);
  return score <= kLargestFloat ? (score >= -kLargestFloat ? key : 0) : kNotFinite;
}

EVERKERNEL_PORTABLE std::uint32_t token_of(Key key) { return ~key & kTokenMask; }

EVERKERNEL_PORTABLE float score_of(Key key) {
  const auto ordered = static_cast<std::uint32_t>(key >> kTokenBits);
  return float_of(ordered >> 31 != 0 ? ordered & 0x7FFFFFFFU : ~ordered);
}

EVERKERNEL_PORTABLE Key greater(Key a, Key b) { return a > b ? a : b; }

/// The lowest key that has the score of `key`, and never less than kLowestKey.
EVERKERNEL_PORTABLE Key with_ties(Key key) { return greater(key & ~kTokenMask, kLowestKey); }

/// What a row's greatest key says about it.
EVERKERNEL_PORTABLE SamplingError error_of(Key best) {
  if (best == kNotFinite) return SamplingError::not_finite;
  return best == 0 ? SamplingError::nothing_allowed : SamplingError::none;
}

}  // namespace everkernel::detail::sampling
