// What a row's parameters mean for one token. The device code and the CPU version differ only in how they search.
#pragma once

#include <kernels/sampling/arguments.hpp>
#include <kernels/sampling/key.hpp>

namespace everkernel::detail::sampling {

/// Calls `check(holds, name, value, range)` for each parameter.
template <class Check>
EVERKERNEL_PORTABLE void check_each(const SamplingParameters& p, Check& check) {
  constexpr float kMost = kLargestFloat;
  check(p.temperature >= 0 && p.temperature <= kMost, "temperature", p.temperature, "finite and at least 0");
  check(p.top_k >= 0, "top_k", p.top_k, "at least 0");
  check(p.top_p >= 0 && p.top_p <= 1, "top_p", p.top_p, "from 0 to 1");
  check(p.min_p >= 0 && p.min_p <= 1, "min_p", p.min_p, "from 0 to 1");
  check(p.repetition_penalty > 0 && p.repetition_penalty <= kMost, "repetition_penalty", p.repetition_penalty,
        "finite and above 0");
  check(p.presence_penalty >= -kMost && p.presence_penalty <= kMost, "presence_penalty", p.presence_penalty, "finite");
  check(p.frequency_penalty >= -kMost && p.frequency_penalty <= kMost, "frequency_penalty", p.frequency_penalty,
        "finite");
}

template <class Check>
EVERKERNEL_PORTABLE void check_each(const SamplingRow& row, std::int32_t vocabulary, Check& check) {
  check_each(row.parameters, check);
  check(row.forced_token < vocabulary, "forced_token", row.forced_token, "below the size of the vocabulary");
  static_assert(kMaxTopTokens == 20);
  check(row.top_count >= 0 && row.top_count <= kMaxTopTokens, "top_count", row.top_count, "from 0 to 20");
  check(row.slot >= 0, "slot", row.slot, "at least 0");
}

struct AllHold {
  bool result = true;

  template <class Value>
  EVERKERNEL_PORTABLE void operator()(bool holds, const char* /*name*/, Value /*value*/, const char* /*range*/) {
    result &= holds;
  }
};

EVERKERNEL_PORTABLE bool is_valid(const SamplingRow& row, const SamplingArguments& arguments) {
  AllHold all;
  check_each(row, arguments.vocabulary, all);
  const std::size_t slots = std::size_t{1} + static_cast<std::uint32_t>(row.slot);
  return all.result && (!row.use_counts || slots * arguments.vocabulary <= arguments.counts.size()) &&
         (!row.use_bias || slots * arguments.vocabulary <= arguments.bias.size()) &&
         (!row.use_mask || slots * mask_words(arguments.vocabulary) <= arguments.masks.size());
}

/// Whether the row's token is simply the best one.
EVERKERNEL_PORTABLE bool is_greedy(const SamplingParameters& p) { return p.temperature == 0 || p.top_p == 0; }

EVERKERNEL_PORTABLE bool wants_log_probabilities(const SamplingRow& row) {
  return row.log_probability || row.top_count > 0;
}

/// Where a row's slot starts in the tables of counts and bias.
EVERKERNEL_PORTABLE std::size_t slot_start(const SamplingRow& row, const SamplingArguments& arguments) {
  return static_cast<std::size_t>(row.slot) * arguments.vocabulary;
}

/// Turns logits into keys by bias, mask and penalties. Temperature keeps the order, so it is left to Weights.
class Adjustments {
 public:
  /// What the tables say about one token.
  struct Entry {
    float bias;
    std::uint32_t count;
    std::uint32_t mask_word;
  };

  /// Changes nothing.
  Adjustments() = default;

  EVERKERNEL_PORTABLE Adjustments(const SamplingRow& row, const SamplingArguments& arguments)
      : bias_(arguments.bias.data() + (row.use_bias ? slot_start(row, arguments) : 0)),
        counts_(arguments.counts.data() + (row.use_counts ? slot_start(row, arguments) : 0)),
        mask_(arguments.masks.data() + (row.use_mask ? row.slot * mask_words(arguments.vocabulary) : 0)),
        repetition_(row.parameters.repetition_penalty),
        presence_(row.parameters.presence_penalty),
        frequency_(row.parameters.frequency_penalty),
        use_bias_(row.use_bias),
        use_counts_(row.use_counts),
        use_mask_(row.use_mask) {}

  EVERKERNEL_PORTABLE bool any() const { return use_bias_ || use_counts_ || use_mask_; }

  EVERKERNEL_PORTABLE Entry look_up(std::uint32_t token) const {
    return {use_bias_ ? bias_[token] : 0, use_counts_ ? counts_[token] : 0, use_mask_ ? mask_[token / 32] : ~0U};
  }

  /// NaN and +infinity stay as they are even under the mask: they mean that something went wrong earlier.
  EVERKERNEL_PORTABLE float score(float logit, Entry entry, std::uint32_t token) const {
    float score = logit + entry.bias;
    if (entry.count != 0) {
      score = score < 0 ? multiply(score, repetition_) : score / repetition_;
      const std::uint32_t generated = entry.count & ~kInPrompt;
      if (generated != 0) score -= multiply_add(static_cast<float>(generated), frequency_, presence_);
    }
    return (entry.mask_word >> token % 32 & 1U) != 0 ? score : score + float_of(kMinusInfinityBits);
  }

  EVERKERNEL_PORTABLE Key key(float logit, std::uint32_t token) const {
    return make_key(score(logit, look_up(token), token), token);
  }

 private:
  const float* bias_ = nullptr;
  const std::uint32_t* counts_ = nullptr;
  const std::uint32_t* mask_ = nullptr;
  float repetition_ = 1;
  float presence_ = 0;
  float frequency_ = 0;
  bool use_bias_ = false;
  bool use_counts_ = false;
  bool use_mask_ = false;
};

/// A token's probability relative to the best token's, in fixed point, so that sums do not depend on their order.
using Mass = std::uint64_t;
inline constexpr int kMassBits = 38;

/// The softmax of a row's scores at a temperature, before it is normalised.
class Weights {
 public:
  EVERKERNEL_PORTABLE Weights(Key best, float temperature)
      : best_(score_of(best)), scale_(kLog2OfE / (temperature > 0x1p-126F ? temperature : 0x1p-126F)) {}

  /// 0 for the best token. The lower limit is too low to have a mass or to win a draw.
  EVERKERNEL_PORTABLE float log2_weight(Key key) const {
    const float power = multiply(score_of(key) - best_, scale_);
    return power > -126 ? power : -126;
  }

  EVERKERNEL_PORTABLE Mass mass(Key key) const { return static_cast<Mass>(exp2_of(log2_weight(key), kMassBits)); }

  /// At temperature 1, given the mass of all tokens.
  EVERKERNEL_PORTABLE float log_probability(float logit, Mass total) const {
    Split sum = split(static_cast<float>(total));
    sum.exponent -= kMassBits;
    return multiply_add(log2_of(sum), -kLnOf2, logit - best_);
  }

 private:
  float best_;
  float scale_;
};

/// Top-p keeps a token if the mass above it is less than this.
EVERKERNEL_PORTABLE Mass top_p_limit(float top_p, Mass total) {
  if (top_p == 1) return ~Mass{0};
  // As a float 0.8 is a little more than 0.8, which must not let in the ninth of ten equal tokens.
  return static_cast<Mass>(static_cast<double>(total) * (top_p * (1 - 0x1p-24))) + 1;
}

/// Of any set of tokens, the one with the greatest ticket is a fair draw from those that pass min-p.
class Lottery {
 public:
  EVERKERNEL_PORTABLE Lottery(const SamplingRow& row, Key best)
      : weights_(best, row.parameters.temperature),
        noise_(row.seed, row.position),
        least_(log2_of(split(row.parameters.min_p + 0.0F))) {}

  EVERKERNEL_PORTABLE const Weights& weights() const { return weights_; }

  /// A key for the same token, or 0 if min-p drops it.
  EVERKERNEL_PORTABLE Key ticket(Key key) const {
    const float power = weights_.log2_weight(key);
    const Key ticket = make_key(power + noise_(token_of(key)), token_of(key));
    return power >= least_ ? ticket : 0;
  }

 private:
  Weights weights_;
  Noise noise_;
  float least_;
};

/// The start of a SamplingResult.
struct Verdict {
  std::int32_t token = -1;
  float log_probability = 0;
  SamplingError error = SamplingError::none;
  std::int32_t top_count = 0;
};

EVERKERNEL_PORTABLE void write(const Verdict& verdict, SamplingResult& result) {
  result.token = verdict.token;
  result.log_probability = verdict.log_probability;
  result.error = verdict.error;
  result.top_count = verdict.top_count;
}

}  // namespace everkernel::detail::sampling
