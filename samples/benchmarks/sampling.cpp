// Times the sampling task alone, for each kind of request, and what that adds to greedy choice.
#include <everkernel/runtime.hpp>
#include <everkernel/sampling.hpp>

#include <fmt/core.h>
#include <CLI/CLI.hpp>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>
#include <random>

namespace {

using everkernel::SamplingRow;

struct Kind {
  const char* name;
  SamplingRow request;
};

const Kind kKinds[]{
    {"greedy", {.parameters = {.temperature = 0}}},
    {"skipped (the queue's own time)", {.skip = true}},
    {"temperature", {.parameters = {.temperature = 0.8F}}},
    {"min-p 0.05", {.parameters = {.min_p = 0.05F}}},
    {"top-k 50, top-p 0.9", {.parameters = {.top_k = 50, .top_p = 0.9F}}},
    {"the same with mask and penalty",
     {.parameters = {.top_k = 50, .top_p = 0.9F, .repetition_penalty = 1.1F}, .use_counts = true, .use_mask = true}},
    {"top-p 0.9", {.parameters = {.top_p = 0.9F}}},
    {"top-p 0.3", {.parameters = {.top_p = 0.3F}}},
    {"top-k 1000, top-p 0.9", {.parameters = {.top_k = 1000, .top_p = 0.9F}}},
    {"greedy, 20 log-probabilities", {.parameters = {.temperature = 0}, .top_count = 20}},
};

/// Flat logits are what random weights give. Peaked ones favour low ids, as a trained model does.
std::vector<float> make_logits(int rows, int vocabulary, bool peaked) {
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  std::vector<float> logits;
  for (int row = 0; row < rows; ++row) {
    for (int token = 0; token < vocabulary; ++token) {
      logits.push_back(peaked ? 2 * normal(random) - 2 * std::log(static_cast<float>(token) + 200) : normal(random));
    }
  }
  return logits;
}

constexpr std::uint32_t kMaskWord = 0xF7F7F7F7U;

/// Whether the request may draw this token. The penalty changes from run to run, so there only the mask is checked.
bool keeps(const SamplingRow& request, std::span<const float> logits, int token) {
  if (request.use_mask) return (kMaskWord >> token % 32 & 1) != 0;
  const everkernel::SamplingParameters& wanted = request.parameters;
  const float own = logits[token];
  const float best = *std::max_element(logits.begin(), logits.end());
  if (wanted.temperature == 0) return own == best;
  int better = 0;
  double better_weight = 0;
  double weight = 0;
  for (const float logit : logits) {
    const double share = wanted.top_p < 1 ? std::exp((logit - best) / wanted.temperature) : 0;
    weight += share;
    better += logit > own ? 1 : 0;
    better_weight += logit > own ? share : 0;
  }
  return (wanted.top_k == 0 || better < wanted.top_k) && better_weight <= (wanted.top_p + 1e-4) * weight &&
         std::exp((own - best) / wanted.temperature) >= 0.999 * wanted.min_p;
}

struct Timing {
  double mean;
  double worst;
};

class Benchmark {
 public:
  Benchmark(const everkernel::Runtime& runtime, int rows, int vocabulary)
      : runtime_(runtime),
        rows_(rows),
        vocabulary_(vocabulary),
        requests_(runtime_.allocate<SamplingRow>(rows)),
        results_(runtime_.allocate<everkernel::SamplingResult>(rows)),
        scratch_(runtime_.allocate<void>(everkernel::sampling_scratch_bytes())),
        counts_(runtime_.allocate<std::uint32_t>(static_cast<std::size_t>(rows) * vocabulary)),
        masks_(runtime_.upload(std::vector(rows * everkernel::mask_words(vocabulary), kMaskWord))) {}

  /// Microseconds per run, over several seeds: the number of rounds that top-p takes depends on the draw.
  Timing time(everkernel::Span<const float> logits, const SamplingRow& request) {
    const bool on_gpu = runtime_.device().kind == everkernel::Device::gpu;
    const std::uint32_t runs = on_gpu ? 100 : 1;
    const everkernel::Task task = everkernel::sample({.rows = rows_,
                                                      .vocabulary = vocabulary_,
                                                      .logits = logits,
                                                      .requests = requests_,
                                                      .results = results_,
                                                      .scratch = scratch_,
                                                      .counts = counts_,
                                                      .masks = masks_});
    runtime_.prepare(task);
    std::vector<double> times(on_gpu ? 20 : 2);
    for (std::size_t seed = 0; seed < times.size(); ++seed) {
      std::vector<SamplingRow> requests(rows_, request);
      for (int row = 0; row < rows_; ++row) {
        requests[row].seed = seed;
        requests[row].position = requests[row].slot = row;
      }
      runtime_.upload(requests_, requests);
      runtime_.submit(task).wait();
      if (seed == 0 && !request.skip) check_tokens(runtime_.download(logits), request);

      const auto start = std::chrono::steady_clock::now();
      runtime_.submit(task, {.runs = runs}).wait();
      times[seed] = std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count() / runs;
      if (!request.skip) check_results();
    }
    return {std::reduce(times.begin(), times.end()) / static_cast<double>(times.size()), std::ranges::max(times)};
  }

 private:
  void check_results() {
    for (const everkernel::SamplingResult& result : runtime_.download(results_)) {
      if (result.token < 0) throw everkernel::Error(std::string(describe(result.error)));
    }
  }

  void check_tokens(std::span<const float> logits, const SamplingRow& request) {
    check_results();
    for (const everkernel::SamplingResult& result : runtime_.download(results_)) {
      if (result.token >= vocabulary_ || !keeps(request, logits.first(vocabulary_), result.token)) {
        throw everkernel::Error(fmt::format("The task drew token {}, which the request rules out.", result.token));
      }
      logits = logits.subspan(vocabulary_);
    }
  }

  everkernel::Runtime runtime_;
  int rows_;
  int vocabulary_;
  everkernel::Buffer<SamplingRow> requests_;
  everkernel::Buffer<everkernel::SamplingResult> results_;
  everkernel::Buffer<void> scratch_;
  everkernel::Buffer<std::uint32_t> counts_;
  everkernel::Buffer<std::uint32_t> masks_;
};

void report(everkernel::Runtime& runtime, int rows, int vocabulary) {
  Benchmark benchmark(runtime, rows, vocabulary);
  const auto flat = runtime.upload(make_logits(rows, vocabulary, false));
  const auto peaked = runtime.upload(make_logits(rows, vocabulary, true));
  fmt::print("\n{:<32}{:>8}{:>8}{:>8}{:>10}{:>8}{:>8}\n", fmt::format("{} x {}", rows, vocabulary), "flat", "added",
             "worst", "peaked", "added", "worst");
  std::optional<std::pair<Timing, Timing>> greedy;
  for (const auto& [name, request] : kKinds) {
    const Timing on_flat = benchmark.time(flat, request);
    const Timing on_peaked = benchmark.time(peaked, request);
    if (!greedy) greedy = {on_flat, on_peaked};
    fmt::print("{:<32}{:>8.1f}{:>8.1f}{:>8.1f}{:>10.1f}{:>8.1f}{:>8.1f}\n", name, on_flat.mean,
               on_flat.mean - greedy->first.mean, on_flat.worst, on_peaked.mean, on_peaked.mean - greedy->second.mean,
               on_peaked.worst);
  }
}

/// On flat logits. Each result has its request, so that a peer can be given the same.
void add_results(everkernel::Runtime& runtime, int rows, int vocabulary, nlohmann::json& results) {
  Benchmark benchmark(runtime, rows, vocabulary);
  const auto flat = runtime.upload(make_logits(rows, vocabulary, false));
  for (const auto& [name, request] : kKinds) {
    if (request.skip) continue;
    const Timing timing = benchmark.time(flat, request);
    const everkernel::SamplingParameters& wanted = request.parameters;
    const nlohmann::json described{{"temperature", wanted.temperature},
                                   {"top_k", wanted.top_k},
                                   {"top_p", wanted.top_p},
                                   {"min_p", wanted.min_p},
                                   {"repetition_penalty", wanted.repetition_penalty},
                                   {"masked", request.use_mask},
                                   {"top_count", request.top_count}};
    results.push_back(
        {{"name", name}, {"rows", rows}, {"us", timing.mean}, {"worst_us", timing.worst}, {"request", described}});
  }
}

}  // namespace

int main(int argc, char** argv) try {
  std::vector<int> row_counts{1};
  int vocabulary = 128256;
  bool json = false;
  CLI::App app("Times the sampling task, on the GPU if there is one.");
  app.add_option("--rows", row_counts, "Row counts, such as 1,8,32")->delimiter(',')->check(CLI::Range(1, 32));
  app.add_option("--vocabulary", vocabulary)->check(CLI::Range(1, everkernel::kMaxVocabulary))->capture_default_str();
  app.add_flag("--json", json, "Print JSON");
  CLI11_PARSE(app, argc, argv);

  everkernel::Runtime runtime;
  if (json) {
    nlohmann::json results;
    for (const int rows : row_counts) add_results(runtime, rows, vocabulary, results);
    fmt::print("{}\n", nlohmann::json{{"device", runtime.device().name}, {"results", results}}.dump());
    return 0;
  }
  fmt::print("{}: microseconds per run; the mean, what it adds to greedy, and the worst seed.\n",
             runtime.device().name);
  for (const int rows : row_counts) report(runtime, rows, vocabulary);
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
