// CheckedOptions: a request's options, checked against its Decoder.
#pragma once

#include <everkernel/model.hpp>
#include <everkernel/request_options.hpp>

#include "runtime/decode/state/holdings.hpp"

namespace everkernel::detail {

/// What a Decoder can take.
struct Capacity {
  const ModelInfo& model;
  std::size_t longest;  ///< The longest sequence that the KV cache can serve.
  bool final_hidden;
};

struct CheckedOptions {
  CheckedOptions() = default;
  /// For a sequence that has `prompt` positions already. `seed` serves unless they have one. Throws InvalidArgument.
  CheckedOptions(const RequestOptions& options, std::size_t prompt, const Capacity& capacity, std::uint64_t seed);

  /// Whether a Token carries anything that only the device can tell.
  [[nodiscard]] bool reports() const {
    return sampling.log_probability || sampling.top_count > 0 || keep_logits || keep_hidden;
  }
  [[nodiscard]] bool reads_logits() const { return keep_logits || lock_step == LockStep::logits; }

  int prompt_length = 0;
  int length_limit = 0;
  SamplingRow sampling;
  std::vector<std::int32_t> stop_ids;
  std::map<std::int32_t, float> logit_bias;
  std::vector<std::uint32_t> allowed;
  bool keep_logits = false;
  bool keep_hidden = false;
  bool score_prompt = false;
  LockStep lock_step = LockStep::off;
  std::uint64_t tag = 0;
  int speculate = 0;
  int priority = 0;
  ScopeName scope;
};

/// With the temperature that the options imply.
SamplingParameters sampling_parameters(const RequestOptions& options);

/// Throws InvalidArgument, naming `what`, unless `mask` is empty or has a bit for each token.
void require_mask(std::string_view what, std::span<const std::uint32_t> mask, const ModelInfo& model);

}  // namespace everkernel::detail
