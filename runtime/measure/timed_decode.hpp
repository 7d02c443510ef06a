// Runs a batch of requests to their end, and times their tokens as the host sees them.
#pragma once

#include <everkernel/decoder.hpp>

#include <functional>
#include <optional>
#include <vector>

namespace everkernel::detail {

struct DecodeJob {
  std::vector<std::int32_t> prompt;
  RequestOptions options;
  /// So many continuations of the prompt. Each has the seed of the one before, plus one.
  int batch = 1;
  /// What a request in lock-step is answered with, at once.
  std::vector<std::uint32_t> answer_mask{};
  /// Is given the logits of each token of the first request.
  std::function<void(std::span<const float>)> on_logits{};
};

struct DecodeResult {
  std::vector<std::vector<std::int32_t>> tokens;
  Finish finish;  ///< Of the first request, like the time of the first token.
  double first_token_us;
  std::vector<double> gaps_us;  ///< Between one request's tokens, for all requests, in ascending order.
  double total_us;

  /// The gap that `share` of all gaps do not exceed, unless there is none.
  [[nodiscard]] std::optional<double> gap_us(double share) const;
};

/// Throws the error of a request that fails.
DecodeResult timed_decode(Decoder& decoder, const DecodeJob& job);

/// What a step halfway through the job must read: each weight once, and the live KV cache.
double step_bytes(const ModelInfo& model, const DecodeJob& job, const DecodeResult& result);

}  // namespace everkernel::detail
