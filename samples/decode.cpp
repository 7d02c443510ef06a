// Generates token ids from a checkpoint or a preset, and reports how close that comes to the speed of memory.
#include <everkernel/decoder.hpp>
#include <everkernel/sampling.hpp>

#include <fmt/format.h>
#include <CLI/CLI.hpp>
#include <nlohmann/json.hpp>

#include <charconv>
#include <chrono>
#include <cstring>
#include <fstream>
#include <random>
#include <sstream>

#include "runtime/measure/bandwidth.hpp"
#include "runtime/measure/timed_decode.hpp"
#include "support/loading.hpp"

namespace {

using everkernel::InvalidArgument;
using everkernel::detail::DecodeJob;
using everkernel::detail::DecodeResult;
using Json = nlohmann::ordered_json;

struct Arguments {
  std::string model = "smollm2-135m";
  std::string quantize = "none";
  std::string device = "auto";
  std::optional<std::string> prompt_ids;
  int prompt_length = 32;
  int new_tokens = 128;
  bool ignore_eos = false;
  std::optional<float> temperature;
  everkernel::SamplingParameters sampling;
  std::uint64_t seed = 0;
  int batch = 1;
  std::optional<std::string> lock_step;
  std::string dump_logits;
  std::string trace;
  int trace_tasks = 1024;
  bool json = false;
};

void declare(CLI::App& app, Arguments& to) {
  const CLI::Range positive(1, std::numeric_limits<int>::max());
  const auto no_minus = [](const std::string& text) { return text.starts_with('-') ? "It must be 0 or more." : ""; };
  app.option_defaults()->always_capture_default();
  app.add_option("--model", to.model,
                 fmt::format("A Hugging Face folder, or a preset with random weights: {}",
                             fmt::join(everkernel::Model::presets(), ", ")));
  app.add_option("--quantize", to.quantize, "Rounds the layers' weights to this format while loading")
      ->check(CLI::IsMember(kQuantizations));
  app.add_option("--device", to.device)->check(CLI::IsMember({"auto", "gpu", "cpu"}));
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
  app.add_option("--lock-step", to.lock_step, "Answers at each token: plainly, with a mask, or on seeing the logits")
      ->expected(0, 1)
      ->default_str("tokens")
      ->check(CLI::IsMember({"tokens", "masks", "logits"}));
  app.add_option("--dump-logits", to.dump_logits, "Writes the model's logits here: float32, one row per new token");
  auto* trace =
      app.add_option("--trace", to.trace, "Writes a Perfetto timeline of the last steps here, and sums it up");
  app.add_option("--trace-tasks", to.trace_tasks, "The trace keeps so many of each SM")->check(positive)->needs(trace);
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

std::vector<std::int32_t> make_prompt(const Arguments& arguments, const everkernel::ModelInfo& model) {
  std::vector<std::int32_t> prompt;
  if (arguments.prompt_ids) prompt = parse_ids(*arguments.prompt_ids);
  const std::size_t length = prompt.empty() ? arguments.prompt_length : prompt.size();
  if (length + arguments.new_tokens > static_cast<std::size_t>(model.context)) {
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
  for (std::mt19937 random; prompt.size() < length;) prompt.push_back(random() % model.vocabulary);
  return prompt;
}

DecodeJob make_job(const Arguments& arguments, const everkernel::ModelInfo& model) {
  everkernel::SamplingParameters sampling = arguments.sampling;
  const bool filters = sampling.top_k != 0 || sampling.top_p != 1 || sampling.min_p != 0;
  sampling.temperature = arguments.temperature.value_or(filters ? 1.0F : 0.0F);
  everkernel::validate(sampling);

  DecodeJob job{.prompt = make_prompt(arguments, model),
                .options = {.max_tokens = arguments.new_tokens,
                            .temperature = sampling.temperature,
                            .top_k = sampling.top_k,
                            .top_p = sampling.top_p,
                            .min_p = sampling.min_p,
                            .repetition_penalty = sampling.repetition_penalty,
                            .seed = arguments.seed,
                            .ignore_eos = arguments.ignore_eos},
                .batch = arguments.batch};
  if (arguments.lock_step) job.options.lock_step = everkernel::LockStep::tokens;
  if (arguments.lock_step == "logits") job.options.lock_step = everkernel::LockStep::logits;
  if (arguments.lock_step == "masks") job.answer_mask.assign(everkernel::mask_words(model.vocabulary), ~0U);
  return job;
}

/// The prompt once, and for each running request its new tokens and a copy of the prompt's last page.
std::size_t cache_tokens(const DecodeJob& job) {
  const std::size_t running = std::min(job.batch, everkernel::Decoder::kMaxRunning);
  return job.prompt.size() + running * (*job.options.max_tokens + 2 * everkernel::kPageTokens);
}

void warm_up(everkernel::Decoder& decoder, DecodeJob job) {
  job.prompt.resize(std::min<std::size_t>(job.prompt.size(), 40));
  job.options.max_tokens = std::min(*job.options.max_tokens, 4);
  job.batch = std::min(job.batch, everkernel::Decoder::kMaxRunning);
  timed_decode(decoder, job);
}

void require_written(const std::ostream& file, const std::string& path, const char* what = "logits") {
  if (!file) throw InvalidArgument(fmt::format("Cannot write the {} to {}: {}.", what, path, std::strerror(errno)));
}

/// A run of its own, which keeps the copies out of the timed one. The same input gives the same bits.
DecodeResult dump_logits(everkernel::Decoder& decoder, DecodeJob job, const std::string& path) {
  std::ofstream file(path, std::ios::binary);
  job.on_logits = [&](std::span<const float> row) {
    file.write(reinterpret_cast<const char*>(row.data()), static_cast<std::streamsize>(row.size_bytes()));
    require_written(file.flush(), path);
  };
  return timed_decode(decoder, job);
}

Json number_or_null(std::optional<double> value) { return value ? Json(*value) : Json(); }

Json run(const Arguments& arguments) {
  const everkernel::LoadOptions loading = load_options(arguments.quantize);
  // All that can be checked quickly comes before the slow parts.
  const DecodeJob job = make_job(arguments, everkernel::Model::inspect(arguments.model, loading));
  const bool dumps = !arguments.dump_logits.empty();
  if (dumps) require_written(std::ofstream(arguments.dump_logits, std::ios::app), arguments.dump_logits);
  const bool traces = !arguments.trace.empty();
  if (traces) require_written(std::ofstream(arguments.trace, std::ios::app), arguments.trace, "trace");

  everkernel::RuntimeOptions options;
  if (arguments.device == "gpu") options.device = everkernel::Device::gpu;
  if (arguments.device == "cpu") options.device = everkernel::Device::cpu;
  const double bytes_per_second = everkernel::detail::measure_read_bandwidth(options);
  if (traces) options.trace_tasks = arguments.trace_tasks;
  everkernel::Runtime runtime(options);
  const auto start = std::chrono::steady_clock::now();
  const auto model = everkernel::Model::load(runtime, arguments.model, loading);
  const double load_seconds = seconds_since(start);
  // With shared prefixes, the timed run would find its prompt computed already.
  everkernel::Decoder decoder(model, {.cache_tokens = cache_tokens(job), .share_prefixes = false});
  const double ready_seconds = seconds_since(start);

  std::optional<DecodeResult> dumped;
  if (dumps) {
    dumped = dump_logits(decoder, job, arguments.dump_logits);
  } else {
    warm_up(decoder, job);
  }
  runtime.park();
  if (traces) runtime.take_trace();  // Forgets the warm-up.
  const std::uint64_t launches = runtime.statistics().launches;
  const DecodeResult result = timed_decode(decoder, job);
  if (dumped && dumped->tokens != result.tokens) {
    throw everkernel::DeviceError("Two runs gave different tokens, so the logits are not those of the timed run.");
  }

  const std::optional<double> median_us = result.gap_us(0.5);
  const double floor_us = 1e6 * step_bytes(model.info(), job, result) / bytes_per_second;
  Json report{{"model", model.info().name},
              {"random_weights", model.info().random_weights},
              {"quantization", name_of(model.info().quantization)},
              {"weight_bytes", model.info().weight_bytes},
              {"load_seconds", load_seconds},
              {"ready_seconds", ready_seconds},
              {"device", runtime.device().kind == everkernel::Device::gpu ? "gpu" : "cpu"},
              {"device_name", runtime.device().name},
              {"prompt_length", job.prompt.size()},
              {"batch", job.batch},
              {"tokens", result.tokens.front()},
              {"finish", result.finish == everkernel::Finish::stop ? "stop" : "length"},
              {"first_token_us", result.first_token_us},
              {"median_us_per_token", number_or_null(median_us)},
              {"p99_us_per_token", number_or_null(result.gap_us(0.99))},
              {"tokens_per_second", 1e6 * static_cast<double>(result.gaps_us.size() + job.batch) / result.total_us},
              {"read_gb_per_second", bytes_per_second / 1e9},
              {"floor_us", floor_us},
              {"efficiency", median_us ? Json(floor_us / *median_us) : Json()},
              {"kernel_launches", runtime.statistics().launches - launches}};
  if (job.batch > 1) report["batch_tokens"] = result.tokens;
  if (traces) {
    const everkernel::Trace trace = runtime.take_trace();
    std::ofstream file(arguments.trace);
    require_written(file << trace.json() << std::flush, arguments.trace, "trace");
    report["trace_summary"] = trace.summary(bytes_per_second);
  }
  return report;
}

void print(const Json& report) {
  const auto text = [&](const char* key) { return report[key].get<std::string>(); };
  const auto number = [&](const char* key) { return report[key].get<double>(); };
  const auto tokens = report["tokens"].get<std::vector<std::int32_t>>();
  fmt::print("model        {}{}\n", text("model"),
             report["random_weights"].get<bool>() ? " (random weights: the tokens mean nothing)" : "");
  fmt::print("weights      {:.2f} GB, quantisation {}; loaded in {:.2f} s, ready to decode in {:.2f} s\n",
             number("weight_bytes") / 1e9, text("quantization"), number("load_seconds"), number("ready_seconds"));
  fmt::print("device       {} ({})\n", text("device"), text("device_name"));
  fmt::print("tokens       {} in, {} out, batch {}: {}\n", number("prompt_length"), tokens.size(), number("batch"),
             fmt::join(tokens, " "));
  fmt::print("first token  {:.0f} us\n", number("first_token_us"));
  if (tokens.size() > 1) {
    fmt::print("per token    {:.1f} us at the median, {:.1f} us at p99\n", number("median_us_per_token"),
               number("p99_us_per_token"));
    fmt::print("floor        {:.1f} us at {:.0f} GB/s, so the efficiency is {:.1f}%\n", number("floor_us"),
               number("read_gb_per_second"), 100 * number("efficiency"));
  }
  fmt::print("in all       {:.1f} tokens/s, kernel launches: {}\n", number("tokens_per_second"),
             number("kernel_launches"));
  if (report.contains("trace_summary")) fmt::print("\n{}", text("trace_summary"));
}

}  // namespace

int main(int argc, char** argv) {
  CLI::App app("Generates token ids with a Llama-architecture model, and times them.");
  Arguments arguments;
  declare(app, arguments);
  CLI11_PARSE(app, argc, argv);
  try {
    const Json report = run(arguments);
    if (arguments.json) {
      fmt::print("{}\n", report.dump(-1, ' ', false, Json::error_handler_t::replace));
    } else {
      print(report);
    }
  } catch (const std::exception& error) {
    fmt::print(stderr, "decode: {}\n", error.what());
    return 1;
  }
}
