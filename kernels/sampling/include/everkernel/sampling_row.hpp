// What sampling is asked for one row, and what it answers. Plain enough for a task of your own to write and read.
#pragma once

#include <everkernel/portable.hpp>

namespace everkernel {

/// The most alternatives that a result lists.
inline constexpr int kMaxTopTokens = 20;

/// In a word of token counts: the prompt has the token. The bits below count how often it was generated.
inline constexpr std::uint32_t kInPrompt = 0x80000000U;

/// The order is bias, mask, penalties, temperature, top-k, top-p, min-p. The defaults change nothing.
struct SamplingParameters {
  float temperature = 1;         ///< 0 or more. At 0 the best token is chosen, the lowest id among equals.
  std::int32_t top_k = 0;        ///< Keeps the k best tokens and those tied with the last; 0 for all.
  float top_p = 1;               ///< 0 to 1. Keeps a token while those above it have less probability than this.
  float min_p = 0;               ///< 0 to 1. Keeps tokens at least this share as probable as the best.
  float repetition_penalty = 1;  ///< Above 0. Divides, or if negative multiplies, the logit of a token seen before.
  float presence_penalty = 0;    ///< Subtracted from the logit of a token that was generated before.
  float frequency_penalty = 0;   ///< Subtracted once for each time that it was generated.
};

struct SamplingRow {
  SamplingParameters parameters{};
  /// The draw depends on the row's logits, parameters and tables, and on these two alone.
  std::int32_t position = 0;
  std::uint64_t seed = 0;
  /// If not negative, this is the row's token: parameters, bias and mask do not apply.
  std::int32_t forced_token = -1;
  /// How many of the most probable tokens to list, 0 to kMaxTopTokens.
  std::int32_t top_count = 0;
  /// Which row of the tables of counts, bias and masks is this request's. No two rows may count in one slot.
  std::int32_t slot = 0;
  bool use_counts = false;  ///< Penalties have no effect without it. The task then counts the row's token itself.
  bool use_bias = false;
  bool use_mask = false;
  bool log_probability = false;  ///< Whether to report the token's. A `top_count` above 0 implies it.
  bool skip = false;             ///< Nothing else is read or written for the row, not even its result.
};

enum class SamplingError : std::uint32_t {
  none,
  not_finite,       ///< A logit or a bias is NaN or +infinity. (-infinity just rules a token out.)
  nothing_allowed,  ///< Every token is masked or at -infinity.
  bad_row,          ///< A field of the SamplingRow is out of range, or it uses a table that lacks its slot.
};

/// Log-probabilities are natural, and those of the logits as given: before bias, mask, penalties and temperature.
struct TopToken {
  std::int32_t token;
  float log_probability;
};

struct SamplingResult {
  std::int32_t token;     ///< -1 after an error.
  float log_probability;  ///< 0 unless it was asked for.
  SamplingError error;
  /// How many entries of `top` were written: as many as asked, or as have a probability, and none after an error.
  std::int32_t top_count;
  TopToken top[kMaxTopTokens];  ///< The most probable first, and the lowest id first among equals.
};

/// The 32-bit words in one row of the allowed-token bitmask. Token t is bit t % 32 of word t / 32.
EVERKERNEL_PORTABLE constexpr std::size_t mask_words(int vocabulary) {
  return (static_cast<std::size_t>(vocabulary) + 31) / 32;
}

}  // namespace everkernel
