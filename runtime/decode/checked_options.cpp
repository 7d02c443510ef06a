#include "runtime/decode/checked_options.hpp"

#include <everkernel/sampling.hpp>

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "kernels/built_in.hpp"
#include "runtime/decode/items.hpp"

namespace everkernel::detail {
namespace {

int length_limit_for(std::size_t prompt, std::optional<int> max_tokens, const Capacity& capacity) {
  if (prompt == 0) throw InvalidArgument("The prompt is empty. Give at least one token id or embedding row.");
  if (max_tokens && *max_tokens < 0) {
    throw InvalidArgument(fmt::format("max_tokens is {}, but must be 0 or more.", *max_tokens));
  }
  const auto context = static_cast<std::size_t>(capacity.model.context);
  // The last token is never computed, so one can follow a full context.
  if (prompt == context && max_tokens == 1 && prompt <= capacity.longest) return static_cast<int>(prompt + 1);
  const std::size_t least = prompt + (max_tokens == 0 ? 0 : 1);
  if (least > context) {
    throw InvalidArgument(
        fmt::format("The prompt has {} tokens, which leaves no room in the context of {}, {} tokens. Shorten it.",
                    prompt, capacity.model.name, context));
  }
  const std::size_t needed = max_tokens ? std::min(prompt + *max_tokens, context) : least;
  if (needed > capacity.longest) {
    throw InvalidArgument(
        fmt::format("The request can never fit: it needs {} tokens, {} of them its prompt, and the KV cache holds {}. "
                    "Raise cache_tokens, or shorten the prompt or max_tokens.",
                    needed, prompt, capacity.longest));
  }
  return static_cast<int>(max_tokens ? needed : std::min(context, capacity.longest));
}

SamplingRow sampling_row(const RequestOptions& options, std::uint64_t seed) {
  return {
      .parameters = sampling_parameters(options),
      .seed = options.seed.value_or(seed),
      .top_count = options.top_count,
      .use_counts = options.repetition_penalty != 1 || options.presence_penalty != 0 || options.frequency_penalty != 0,
      .use_bias = !options.logit_bias.empty(),
      .log_probability = options.log_probability};
}

}  // namespace

SamplingParameters sampling_parameters(const RequestOptions& options) {
  const bool filters = options.top_k != 0 || options.top_p != 1 || options.min_p != 0;
  return {.temperature = options.temperature.value_or(filters ? 1.0F : 0.0F),
          .top_k = options.top_k,
          .top_p = options.top_p,
          .min_p = options.min_p,
          .repetition_penalty = options.repetition_penalty,
          .presence_penalty = options.presence_penalty,
          .frequency_penalty = options.frequency_penalty};
}

void require_mask(std::string_view what, std::span<const std::uint32_t> mask, const ModelInfo& model) {
  if (mask.empty() || mask.size() == mask_words(model.vocabulary)) return;
  throw InvalidArgument(fmt::format("{} has {} words, but the {} tokens of {} need {}.", what, mask.size(),
                                    model.vocabulary, model.name, mask_words(model.vocabulary)));
}

CheckedOptions::CheckedOptions(const RequestOptions& options, std::size_t prompt, const Capacity& capacity,
                               std::uint64_t seed)
    : prompt_length(static_cast<int>(prompt)),
      length_limit(length_limit_for(prompt, options.max_tokens, capacity)),
      sampling(sampling_row(options, seed)),
      stop_ids(options.stop_ids),
      logit_bias(options.logit_bias),
      allowed(options.allowed),
      keep_logits(options.keep_logits),
      keep_hidden(options.keep_hidden),
      score_prompt(options.score_prompt),
      lock_step(options.max_tokens == 0 ? LockStep::off : options.lock_step),
      tag(options.tag),
      speculate(options.speculate),
      priority(options.priority),
      scope(options.scope.empty() ? nullptr : std::make_shared<const std::string>(options.scope)) {
  const ModelInfo& model = capacity.model;
  validate(sampling, model.vocabulary);
  require_range("speculate", speculate, 0, kMaxDraftTokens);
  require_mask("allowed", allowed, model);
  for (const std::int32_t id : stop_ids) require_token("stop_ids", id, model);
  for (const auto& [id, bias] : logit_bias) {
    require_token("logit_bias", id, model);
    if (std::isnan(bias) || bias == INFINITY) {
      throw InvalidArgument(fmt::format("logit_bias of token {} is {}, but must be finite or -infinity.", id, bias));
    }
  }
  if (keep_hidden && !capacity.final_hidden) {
    throw InvalidArgument("keep_hidden needs the final hidden state. Make the Decoder with final_hidden set.");
  }
  if (!options.ignore_eos) stop_ids.insert(stop_ids.begin(), model.eos_ids.begin(), model.eos_ids.end());
}

}  // namespace everkernel::detail
