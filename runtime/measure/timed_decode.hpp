// Runs a batch of requests to their end, and times their tokens as the host sees them.
#pragma once

#include <everkernel/decoder.hpp>
#include <everkernel/sampling.hpp>

#include <functional>
#include <optional>
#include <vector>

namespace everkernel::detail {

struct DecodeJob {
  std::vector<std::int32_t> prompt;
  RequestOptions options;  ///< Must have `max_tokens`.
  /// So many continuations of the prompt. If there is a seed, each has that of the one before, plus one.
  int batch = 1;
  /// Each request has a prompt of its own. All are computed before any request goes on, so that they decode together.
  bool own_prompts = false;
  /// What a request in lock-step is answered with, at once.
  std::vector<std::uint32_t> answer_mask{};
  /// Is given the logits of each token of the `watched` requests.
  std::function<void(int request, std::span<const float>)> on_logits{};
  /// Is proposed before every step. If it is wrong, each token takes one step that verifies it.
  std::vector<std::int32_t> draft{};
  /// Is called before every step, and may throw to give up.
  std::function<void()> before_step{};
  std::vector<int> watched{0};

  /// With `own_prompts`, it is `prompt` rotated by `request` places.
  [[nodiscard]] std::vector<std::int32_t> prompt_of(int request) const;
  /// With the temperature that the options imply.
  [[nodiscard]] SamplingParameters sampling() const;
};

struct DecodeResult {
  std::vector<std::vector<std::int32_t>> tokens;
  Finish finish;  ///< Of the first request, like the time of the first token.
  double first_token_us;
  /// Between one request's tokens, for all requests, in ascending order. Those that come together share their gap.
  std::vector<double> gaps_us;
  /// Between the steps that gave a request tokens, likewise.
  std::vector<double> cycles_us;
  double total_us;

  /// The gap that `share` of all gaps do not exceed, unless there is none.
  [[nodiscard]] std::optional<double> gap_us(double share) const;
  /// The median cycle, and how many tokens one gave on average.
  [[nodiscard]] std::optional<double> cycle_us() const;
  [[nodiscard]] std::optional<double> tokens_per_cycle() const;
};

/// Throws the error of a request that fails.
DecodeResult timed_decode(Decoder& decoder, const DecodeJob& job);

/// What a step halfway through the job must read: each weight once, of experts only those that such steps chose, and
/// the live KV cache. That takes `kv_bytes_per_token` over all layers.
double step_bytes(const Decoder& decoder, const DecodeJob& job, const DecodeResult& result,
                  std::size_t kv_bytes_per_token);

}  // namespace everkernel::detail
