// Checks and times many decoding workloads in one process. It reads a JSON list of them, each a list of the decode
// sample's arguments, and prints a line of JSON for each as soon as it is done.
#include <everkernel/decoder.hpp>

#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>
#include <string_view>
#include <utility>

#include "runtime/measure/bandwidth.hpp"
#include "support/decode_arguments.hpp"
#include "support/files.hpp"
#include "support/loading.hpp"
#include "support/median.hpp"

namespace {

using everkernel::Decoder;
using everkernel::detail::DecodeJob;
using everkernel::detail::DecodeResult;
using Json = nlohmann::ordered_json;

/// As a share of the logits' own size. Rounding gives a few hundredths, and unrelated logits give 1.4.
constexpr double kMostDifference = 0.1;
/// More than any chunk, so that the cache's size does not narrow the steps, and a model has one kernel.
constexpr std::size_t kLeastCacheTokens = 16384;
constexpr std::size_t kLeastFirstTokens = 5;

DecodeArguments read_workload(const std::vector<std::string>& words) {
  std::vector<std::string> line{"decoding"};
  line.insert(line.end(), words.begin(), words.end());
  std::vector<char*> pointers(line.size());
  std::ranges::transform(line, pointers.begin(), [](std::string& word) { return word.data(); });
  DecodeArguments arguments;
  if (parse(static_cast<int>(pointers.size()), pointers.data(), arguments)) {
    throw std::runtime_error("The decode sample does not take these arguments.");
  }
  return arguments;
}

/// The logits of the last of `tokens`, computed with all before it as one prompt.
std::vector<float> prefill_logits(Decoder& decoder, std::vector<std::int32_t> prompt,
                                  std::span<const std::int32_t> tokens) {
  prompt.insert(prompt.end(), tokens.begin(), tokens.end() - 1);
  std::vector<float> logits;
  const DecodeJob job{.prompt = std::move(prompt),
                      .options = {.max_tokens = 1},
                      .on_logits = [&](int, std::span<const float> row) { logits.assign(row.begin(), row.end()); }};
  timed_decode(decoder, job);
  return logits;
}

double relative_difference(std::span<const float> logits, std::span<const float> expected) {
  double difference = 0;
  double size = 0;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    difference += std::pow(logits[i] - expected[i], 2);
    size += std::pow(expected[i], 2);
  }
  return std::sqrt(difference / size);
}

struct Checked {
  DecodeResult result;
  double difference;
  std::size_t digest;  ///< Of all their logits, in whatever order the requests got them.
};

/// Of the first and the last request of the batch. Decoding and prefill take different kernels to the same logits.
Checked check(Decoder& decoder, DecodeJob job, const std::string& dump_path) {
  LogitsFile dump(dump_path);
  std::map<int, std::vector<float>> last;
  std::map<int, std::vector<std::int32_t>> best;
  std::size_t digest = 0;
  if (job.batch > 1) job.watched.push_back(job.batch - 1);
  job.on_logits = [&](int request, std::span<const float> row) {
    last[request].assign(row.begin(), row.end());
    best[request].push_back(static_cast<std::int32_t>(std::ranges::max_element(row) - row.begin()));
    digest += std::hash<std::string_view>()({reinterpret_cast<const char*>(row.data()), row.size_bytes()});
    if (request == 0) dump.write(row);
  };
  Checked checked{timed_decode(decoder, job), 0, 0};
  checked.digest = digest;
  const bool greedy = job.sampling().temperature == 0 && job.options.repetition_penalty == 1;
  for (const int request : job.watched) {
    const std::vector<std::int32_t>& tokens = checked.result.tokens[request];
    if (greedy && tokens != best.at(request)) throw std::runtime_error("A greedy token is not the best of its logits.");
    const double difference =
        relative_difference(last.at(request), prefill_logits(decoder, job.prompt_of(request), tokens));
    if (!(difference <= kMostDifference)) {
      throw std::runtime_error(
          fmt::format("The last logits differ from prefill's by {:.3f} of their size.", difference));
    }
    checked.difference = std::max(checked.difference, difference);
  }
  return checked;
}

Json measure(Decoder& decoder, const DecodeArguments& arguments, const DecodeJob& job, int trials) {
  const Checked checked = check(decoder, job, arguments.dump_logits);
  const everkernel::DecoderStatistics before = decoder.statistics();
  std::vector<double> firsts;
  DecodeResult all{};
  for (int trial = 0; trial < trials; ++trial) {
    const DecodeResult result = timed_decode(decoder, job);
    if (result.tokens != checked.result.tokens) throw std::runtime_error("A timed run gave other tokens.");
    firsts.push_back(result.first_token_us);
    all.gaps_us.insert(all.gaps_us.end(), result.gaps_us.begin(), result.gaps_us.end());
  }
  if (all.gaps_us.empty()) throw std::runtime_error("A workload needs at least two new tokens.");
  const everkernel::DecoderStatistics after = decoder.statistics();
  if (!job.draft.empty() && after.drafted == before.drafted) throw std::runtime_error("No draft was verified.");
  DecodeJob first = job;
  first.options.max_tokens = 1;
  while (job.batch == 1 && firsts.size() < kLeastFirstTokens) {
    firsts.push_back(timed_decode(decoder, first).first_token_us);
  }
  std::ranges::sort(all.gaps_us);
  const everkernel::Model& model = decoder.model();
  const std::size_t kv_bytes = kv_bytes_per_token(arguments, model);
  Json report{{"us", *all.gap_us(0.5)},
              {"p99_us", *all.gap_us(0.99)},
              {"first_token_us", percentile(firsts, 50)},
              {"steps", (after.steps - before.steps) / trials},
              {"step_bytes", step_bytes(decoder, job, checked.result, kv_bytes)},
              {"difference_from_prefill", checked.difference},
              {"logits_digest", fmt::format("{:016x}", checked.digest)},
              {"tokens", checked.result.tokens.front()}};
  if (model.info().experts > 0) {
    report["experts"] = model.info().experts;
    report["experts_read"] = model.expert_reads(std::min(job.batch, decoder.max_running())).experts;
  }
  return report;
}

/// Keeps the last model and its Decoder, for the next workload may use them too.
class Models {
 public:
  explicit Models(everkernel::RuntimeOptions options) : options_(std::move(options)) {}

  const everkernel::Model& load(const DecodeArguments& arguments) {
    const std::pair wanted{arguments.model, arguments.loading};
    if (model_ && wanted == loaded_) return *model_;
    decoder_.reset();
    model_.reset();
    // A Runtime for each, or the kernel would keep the variants of the models before.
    everkernel::Runtime runtime(options_);
    loaded_ = wanted;
    const auto start = std::chrono::steady_clock::now();
    model_.emplace(everkernel::Model::load(runtime, arguments.model, load_options(arguments.loading)));
    load_seconds_ = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    return *model_;
  }

  [[nodiscard]] double load_seconds() const { return load_seconds_; }

  Decoder& decoder(const DecodeArguments& arguments, const DecodeJob& job) {
    const everkernel::Model& model = load(arguments);
    everkernel::DecoderOptions wanted = decoder_options(arguments, job);
    wanted.cache_tokens = std::max(wanted.cache_tokens, kLeastCacheTokens);
    if (decoder_ && serves(*decoder_, made_with_, wanted)) return *decoder_;
    made_with_ = wanted;
    return decoder_.emplace(model, wanted);
  }

 private:
  static bool serves(const Decoder& decoder, const everkernel::DecoderOptions& has,
                     const everkernel::DecoderOptions& wanted) {
    return (wanted.max_running == has.max_running || wanted.max_running == decoder.max_running()) &&
           wanted.cache_tokens <= has.cache_tokens && wanted.chunk_tokens == has.chunk_tokens &&
           wanted.cache_format.page_tokens == has.cache_format.page_tokens &&
           wanted.cache_format.type == has.cache_format.type;
  }

  everkernel::RuntimeOptions options_;
  std::pair<std::string, LoadArguments> loaded_;
  std::optional<everkernel::Model> model_;
  double load_seconds_ = 0;
  everkernel::DecoderOptions made_with_;
  std::optional<Decoder> decoder_;
};

Json run(Models& models, const Json& words, int trials) try {
  const DecodeArguments arguments = read_workload(words.get<std::vector<std::string>>());
  const everkernel::Model& model = models.load(arguments);
  DecodeJob job = make_job(arguments, model.info());
  job.draft = wrong_draft(arguments, model.info());
  Decoder& decoder = models.decoder(arguments, job);
  Json report = trials == 0 ? Json::object() : measure(decoder, arguments, job, trials);
  report["bits_per_weight"] = bits_per_weight(model.info());
  report["load_seconds"] = models.load_seconds();
  return report;
} catch (const std::exception& error) {
  return {{"error", error.what()}};
}

void print_line(const Json& report) {
  fmt::print("{}\n", report.dump(-1, ' ', false, Json::error_handler_t::replace));
  std::fflush(stdout);
}

}  // namespace

int main(int argc, char** argv) try {
  int trials = 1;
  bool bandwidth = false;
  CLI::App app("Checks and times the workloads on its input: a JSON list of lists of the decode sample's arguments.");
  app.add_option("--trials", trials, "Timed runs of each; 0 only loads and compiles")->check(CLI::Range(0, 1000));
  app.add_flag("--bandwidth", bandwidth, "Measures how fast the device reads its memory instead");
  CLI11_PARSE(app, argc, argv);

  const everkernel::RuntimeOptions options;
  // It also keeps the CUDA context alive from one model to the next.
  const everkernel::Runtime runtime(options);
  if (bandwidth) {
    print_line({{"device", runtime.device().name},
                {"gpu", runtime.device().kind == everkernel::Device::gpu},
                {"sms", runtime.device().sms},
                {"read_gb_per_second", everkernel::detail::measure_read_bandwidth(options) / 1e9}});
    return 0;
  }
  Models models(options);
  for (const Json& words : Json::parse(std::cin)) print_line(run(models, words, trials));
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "decoding: {}\n", error.what());
  return 1;
}
