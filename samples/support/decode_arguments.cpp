#include "support/decode_arguments.hpp"

#include <everkernel/sampling.hpp>

#include <fmt/format.h>
#include <CLI/CLI.hpp>

#include <algorithm>
#include <charconv>
#include <random>
#include <sstream>

#include "support/load_flags.hpp"

using everkernel::InvalidArgument;
using everkernel::detail::DecodeJob;

namespace {

void declare(CLI::App& app, DecodeArguments& to) {
  const CLI::Range positive(1, std::numeric_limits<int>::max());
  const auto no_minus = [](const std::string& text) { return text.starts_with('-') ? "It must be 0 or more." : ""; };
  app.option_defaults()->always_capture_default();
  app.add_option("--model", to.model,
                 fmt::format("A Hugging Face folder, a cached Hub id, or a preset with random weights: {}",
                             fmt::join(everkernel::Model::presets(), ", ")));
  add_load_flags(app, to.loading);
  app.add_option("--device", to.device)->check(CLI::IsMember(kDevices));
  auto* ids = app.add_option_function<std::string>(
      "--prompt-ids", [&](const std::string& list) { to.prompt_ids = list; }, "The prompt, as in 1,2,3");
  app.add_option("--prompt-length", to.prompt_length, "A prompt of so many random ids")->check(positive)->excludes(ids);
  app.add_option("--new-tokens", to.new_tokens, "The most tokens to generate")->check(positive);
  app.add_flag("--ignore-eos", to.ignore_eos, "Goes on after the model's end-of-sequence token");
  app.add_option("--temperature", to.temperature, "By default 0, which is greedy, or 1 with any of the next three");
  app.add_option("--top-k", to.sampling.top_k, "Keeps the k best tokens; 0 for all");
  app.add_option("--top-p", to.sampling.top_p, "Keeps the best tokens that have this probability together");
  app.add_option("--min-p", to.sampling.min_p, "Keeps tokens at least this share as probable as the best");
  app.add_option("--repetition-penalty", to.sampling.repetition_penalty, "Above 1, discourages tokens seen before");
  app.add_option("--seed", to.seed, "Of the draws; each further request of a batch adds one")->check(no_minus);
  app.add_option("--batch", to.batch, "So many continuations of the prompt at once")->check(CLI::Range(1, 1024));
  app.add_flag("--own-prompts", to.own_prompts, "Each request of a batch has the prompt rotated by one more place");
  app.add_option("--max-running", to.max_running, "The most that run in one step; 0 for the whole batch")
      ->check(CLI::Range(0, everkernel::Decoder::kMaxRunning));
  app.add_option("--lock-step", to.lock_step, "Answers at each token: plainly, with a mask, or on seeing the logits")
      ->expected(0, 1)
      ->default_str("tokens")
      ->check(CLI::IsMember({"tokens", "masks", "logits"}));
  app.add_option("--kv-dtype", to.kv_dtype, "Of the KV cache; auto is the model's type")
      ->check(CLI::IsMember(kKvTypes));
  app.add_option("--page-size", to.page_size, "The tokens in a page of the KV cache")
      ->check(CLI::IsMember({16, 32, 48, 64, 80, 96, 112, 128}));
  app.add_option("--chunk-size", to.chunk_size, "The most prompt tokens in a step; 0 for the device's default");
  app.add_option("--draft", to.draft,
                 fmt::format("A drafter, named as a model is, or {}. By default the checkpoint's own, if any",
                             fmt::join(everkernel::Model::drafter_presets(), ", ")));
  app.add_option("--draft-tokens", to.draft_tokens, "So many from the drafter in each step; by default as many as pay")
      ->check(CLI::Range(0, everkernel::kMaxDrafterTokens));
  app.add_option("--draft-quantize", to.draft_quantize,
                 "The format of the drafter's weights; by default int4 for an MTP head, and else fp8")
      ->check(CLI::IsMember(kQuantizations));
  const CLI::Range draft(0, everkernel::kMaxDraftTokens);
  auto* speculate = app.add_option("--speculate", to.speculate, "Drafts so many tokens from the context")->check(draft);
  app.add_option("--time-draft", to.time_draft, "Also times steps that verify a wrong draft of so many tokens")
      ->check(draft)
      ->excludes(speculate)
      ->excludes("--draft")
      ->excludes("--draft-tokens");
  app.add_option("--dump-logits", to.dump_logits, "Writes the model's logits here: float32, one row per new token");
  auto* trace =
      app.add_option("--trace", to.trace, "Writes a Perfetto timeline of the last steps here, and sums it up");
  app.add_option("--trace-tasks", to.trace_tasks, "The trace keeps so many of each SM")->check(positive)->needs(trace);
  app.add_option("--compile-for", to.compile_for, "Only compiles its kernels ahead of time, for a list like 80,86,90");
  app.add_flag("--json", to.json, "Prints one JSON object");
}

// CLI11's own lists take an empty entry for 0, and 010 for 8.
std::vector<std::int32_t> parse_ids(const std::string& list) {
  std::vector<std::int32_t> ids;
  std::istringstream entries(list + ',');
  for (std::string entry; std::getline(entries >> std::ws, entry, ',');) {
    const char* end = entry.data() + entry.size();
    const std::from_chars_result parsed = std::from_chars(entry.data(), end, ids.emplace_back());
    if (parsed.ec != std::errc() || parsed.ptr != end) {
      throw InvalidArgument(fmt::format("'{}' in --prompt-ids is no token id. Give a list like 1,2,3.", entry));
    }
  }
  return ids;
}

std::vector<std::int32_t> random_ids(std::size_t count, const everkernel::ModelInfo& model, std::mt19937 random) {
  std::vector<std::int32_t> ids(count);
  for (std::int32_t& id : ids) id = static_cast<std::int32_t>(random() % model.vocabulary);
  return ids;
}

std::vector<std::int32_t> make_prompt(const DecodeArguments& arguments, const everkernel::ModelInfo& model) {
  std::vector<std::int32_t> prompt;
  if (arguments.prompt_ids) prompt = parse_ids(*arguments.prompt_ids);
  const std::size_t length = prompt.empty() ? arguments.prompt_length : prompt.size();
  // A single new token may follow a full context.
  if (length + (arguments.new_tokens == 1 ? 0 : arguments.new_tokens) > static_cast<std::size_t>(model.context)) {
    throw InvalidArgument(
        fmt::format("A prompt of {} tokens and {} new tokens are longer than the context of {}, {} "
                    "tokens. Shorten the prompt or lower --new-tokens.",
                    length, arguments.new_tokens, model.name, model.context));
  }
  for (const std::int32_t id : prompt) {
    if (id >= 0 && id < model.vocabulary) continue;
    throw InvalidArgument(
        fmt::format("Token id {} in --prompt-ids is out of range: the vocabulary of {} has the ids 0 to {}.", id,
                    model.name, model.vocabulary - 1));
  }
  return prompt.empty() ? random_ids(length, model, std::mt19937()) : prompt;
}

everkernel::CacheFormat cache_format(const DecodeArguments& arguments) {
  return {arguments.page_size, kKvTypes.at(arguments.kv_dtype)};
}

}  // namespace

std::optional<int> parse(int argc, char** argv, DecodeArguments& to) {
  CLI::App app("Generates token ids with a language model, and times them.");
  declare(app, to);
  CLI11_PARSE(app, argc, argv);
  return std::nullopt;
}

everkernel::LoadOptions load_options(const DecodeArguments& arguments) {
  everkernel::LoadOptions options = load_options(arguments.loading);
  if (arguments.draft_tokens != 0 && arguments.time_draft == 0) options.draft = arguments.draft;
  if (!arguments.draft_quantize.empty()) options.draft_quantize = quantization_named(arguments.draft_quantize);
  return options;
}

DecodeJob make_job(const DecodeArguments& arguments, const everkernel::ModelInfo& model) {
  const everkernel::SamplingParameters& sampling = arguments.sampling;
  DecodeJob job{.prompt = make_prompt(arguments, model),
                .options = {.max_tokens = arguments.new_tokens,
                            .temperature = arguments.temperature,
                            .top_k = sampling.top_k,
                            .top_p = sampling.top_p,
                            .min_p = sampling.min_p,
                            .repetition_penalty = sampling.repetition_penalty,
                            .seed = arguments.seed,
                            .ignore_eos = arguments.ignore_eos,
                            .speculate = arguments.speculate},
                .batch = arguments.batch,
                .own_prompts = arguments.own_prompts};
  everkernel::validate(job.sampling());
  if (arguments.lock_step) job.options.lock_step = everkernel::LockStep::tokens;
  if (arguments.lock_step == "logits") job.options.lock_step = everkernel::LockStep::logits;
  if (arguments.lock_step == "masks") job.answer_mask.assign(everkernel::mask_words(model.vocabulary), ~0U);
  return job;
}

everkernel::DecoderOptions decoder_options(const DecodeArguments& arguments, const DecodeJob& job) {
  // Up to 128 requests, a GPU then has the Programs and the kernel that the library's defaults give it.
  int max_running = job.batch <= 32 ? 0 : std::clamp(job.batch, 128, everkernel::Decoder::kMaxRunning);
  if (arguments.chunk_size > 0) max_running = std::min(max_running, arguments.chunk_size);
  if (arguments.max_running > 0) max_running = arguments.max_running;
  // Each prompt, and for each running request its new tokens and a copy of the prompt's last page.
  const std::size_t running = max_running == 0 ? job.batch : std::min(job.batch, max_running);
  const std::size_t prompts =
      job.own_prompts ? job.batch * (job.prompt.size() + arguments.page_size) : job.prompt.size();
  const std::size_t tokens = prompts + running * (arguments.new_tokens + 2 * arguments.page_size);
  // With fewer states, a step would not have all requests. With shared prefixes, the timed run would find its prompt
  // computed already.
  return {.max_running = max_running,
          .cache_tokens = tokens,
          .cache_states = static_cast<int>(3 * running) + everkernel::kMaxDraftTokens + 1,
          .share_prefixes = false,
          .cache_format = cache_format(arguments),
          .chunk_tokens = arguments.chunk_size,
          .draft_tokens = arguments.draft_tokens};
}

std::vector<std::int32_t> wrong_draft(const DecodeArguments& arguments, const everkernel::ModelInfo& model) {
  return random_ids(arguments.time_draft, model, std::mt19937(1));
}

std::size_t kv_bytes_per_token(const DecodeArguments& arguments, const everkernel::Model& model) {
  return model.cache_bytes(1, cache_format(arguments)) / arguments.page_size;
}
