#include "runtime/measure/timed_decode.hpp"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "runtime/decode/checked_options.hpp"

namespace everkernel::detail {
namespace {

using Clock = std::chrono::steady_clock;

double microseconds(Clock::duration time) { return std::chrono::duration<double, std::micro>(time).count(); }

std::vector<Request> start_requests(Decoder& decoder, const DecodeJob& job) {
  RequestOptions options = job.options;
  options.keep_logits = job.on_logits != nullptr;
  if (job.batch == 1) return {decoder.generate(job.prompt, options)};

  std::vector<Request> prompts;
  const int count = job.own_prompts ? job.batch : 1;
  prompts.reserve(count);
  for (int i = 0; i < count; ++i) prompts.push_back(decoder.generate(job.prompt_of(i), {.max_tokens = 0}));
  for (Request& prompt : prompts) prompt.wait();
  std::vector<Request> requests;
  for (int i = 0; i < job.batch; ++i) {
    if (job.options.seed) options.seed = *job.options.seed + i;
    options.keep_logits = job.on_logits != nullptr && std::ranges::count(job.watched, i) > 0;
    requests.push_back(prompts[i % count].fork({}, options));
  }
  return requests;
}

}  // namespace

std::vector<std::int32_t> DecodeJob::prompt_of(int request) const {
  std::vector<std::int32_t> ids = prompt;
  if (own_prompts && !ids.empty()) std::rotate(ids.begin(), ids.begin() + request % std::ssize(ids), ids.end());
  return ids;
}

SamplingParameters DecodeJob::sampling() const { return sampling_parameters(options); }

std::optional<double> DecodeResult::gap_us(double share) const {
  if (gaps_us.empty()) return std::nullopt;
  return gaps_us[static_cast<std::size_t>(std::ceil(share * static_cast<double>(gaps_us.size()))) - 1];
}

std::optional<double> DecodeResult::cycle_us() const {
  if (cycles_us.empty()) return std::nullopt;
  return cycles_us[(cycles_us.size() - 1) / 2];
}

std::optional<double> DecodeResult::tokens_per_cycle() const {
  if (cycles_us.empty()) return std::nullopt;
  return static_cast<double>(gaps_us.size()) / static_cast<double>(cycles_us.size());
}

DecodeResult timed_decode(Decoder& decoder, const DecodeJob& job) {
  DecodeResult result{.tokens = std::vector<std::vector<std::int32_t>>(job.batch)};
  for (auto& tokens : result.tokens) tokens.reserve(*job.options.max_tokens);
  result.gaps_us.reserve(result.tokens.size() * *job.options.max_tokens);
  result.cycles_us.reserve(result.gaps_us.capacity());

  const Clock::time_point start = Clock::now();
  std::vector<Clock::time_point> latest(job.batch);
  std::vector<Request> requests = start_requests(decoder, job);
  const auto read_tokens = [&](int i) {
    std::vector<std::int32_t>& tokens = result.tokens[i];
    const std::size_t before = tokens.size();
    const Clock::time_point now = Clock::now();
    while (const auto token = requests[i].poll()) {
      tokens.push_back(token->id);
      if (!token->logits.empty()) job.on_logits(i, token->logits);
    }
    if (tokens.size() == before) return;
    if (before == 0) latest[i] = now;
    if (before == 0 && i == 0) result.first_token_us = microseconds(now - start);
    const std::size_t gaps = tokens.size() - std::max<std::size_t>(before, 1);
    for (std::size_t gap = 0; gap < gaps; ++gap) {
      result.gaps_us.push_back(microseconds(now - latest[i]) / static_cast<double>(gaps));
    }
    if (gaps > 0) result.cycles_us.push_back(microseconds(now - latest[i]));
    latest[i] = now;
  };
  do {
    for (int i = 0; i < job.batch; ++i) {
      while (requests[i].waiting()) requests[i].resume({.allowed = job.answer_mask});
      read_tokens(i);
      if (!job.draft.empty()) requests[i].propose(job.draft);
    }
    if (job.before_step) job.before_step();
  } while (decoder.step());
  result.total_us = microseconds(Clock::now() - start);

  for (Request& request : requests) request.wait();
  result.finish = *requests.front().finish();
  std::ranges::sort(result.gaps_us);
  std::ranges::sort(result.cycles_us);
  return result;
}

double step_bytes(const Decoder& decoder, const DecodeJob& job, const DecodeResult& result,
                  std::size_t kv_bytes_per_token) {
  const ModelInfo& model = decoder.model().info();
  const std::size_t running = std::min(job.batch, decoder.max_running());
  const std::size_t generated = result.tokens.front().size() / 2;
  const std::size_t prompts = job.own_prompts ? running : 1;
  std::size_t tokens = 0;  // Over all layers.
  for (const int window : model.windows) {
    const std::size_t seen = window > 0 ? window : model.context;
    const std::size_t own = std::min(generated, seen);
    tokens += prompts * std::min(job.prompt.size(), seen - own) + running * own;
  }
  const std::size_t kv_bytes = tokens * kv_bytes_per_token / std::max<std::size_t>(model.windows.size(), 1);
  const std::size_t weight_bytes = decoder.model().expert_reads(static_cast<int>(running)).step_weight_bytes;
  return static_cast<double>(weight_bytes + kv_bytes + running * model.state_bytes);
}

}  // namespace everkernel::detail
