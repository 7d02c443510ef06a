// Measures how well a model predicts a text. It also shows Model::forward without a Decoder.
#include <everkernel/model.hpp>

#include <fmt/format.h>
#include <CLI/CLI.hpp>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <numeric>

#include "support/files.hpp"
#include "support/load_flags.hpp"

namespace {

using everkernel::Buffer;
using everkernel::InvalidArgument;
using Tokens = std::span<const std::int32_t>;

struct Arguments {
  std::string model;
  std::string tokens;
  std::string device = "auto";
  int context = 2048;
  std::vector<int> rows{128};
  std::string kv_dtype = "auto";
  LoadArguments loading;
  std::string dump_logits;
  bool json = false;
};

void declare(CLI::App& app, Arguments& to) {
  app.add_option("--model", to.model, "A Hugging Face folder")->required();
  app.add_option("--tokens", to.tokens, "A file with the text's token ids, as a JSON list")->required();
  app.add_option("--device", to.device)->check(CLI::IsMember(kDevices))->capture_default_str();
  app.add_option("--context", to.context, "Cuts the text into passages of at most so many tokens")
      ->check(CLI::Range(2, 1 << 24))
      ->capture_default_str();
  app.add_option("--rows", to.rows, "The tokens in each step. Several, as in 64,1,1, take turns")
      ->delimiter(',')
      ->check(CLI::Range(1, 4096))
      ->capture_default_str();
  app.add_option("--kv-dtype", to.kv_dtype, "Of the KV cache; by default the weights'")->check(CLI::IsMember(kKvTypes));
  add_load_flags(app, to.loading);
  app.add_option("--dump-logits", to.dump_logits, "Writes the logits here: float32, one row per predicted token");
  app.add_flag("--json", to.json, "Prints one JSON object");
}

std::vector<std::int32_t> read_tokens(const std::string& path, std::uint64_t vocabulary) {
  std::ifstream file(path);
  if (!file) throw InvalidArgument(fmt::format("Cannot read the token ids in {}.", path));
  const auto list = nlohmann::json::parse(file, nullptr, /*allow_exceptions=*/false);
  const auto is_id = [&](const nlohmann::json& id) {
    return id.is_number_unsigned() && id.get<std::uint64_t>() < vocabulary;
  };
  if (!list.is_array() || list.size() < 2 || !std::all_of(list.begin(), list.end(), is_id)) {
    throw InvalidArgument(
        fmt::format("{} must hold a JSON list of two or more token ids, each from 0 to {}.", path, vocabulary - 1));
  }
  return list.get<std::vector<std::int32_t>>();
}

/// The buffers of one sequence, and a Program for each width of step.
class Reader {
 public:
  Reader(const everkernel::Model& model, const Arguments& arguments, int context)
      : runtime_(model.runtime()), vocabulary_(model.info().vocabulary) {
    const everkernel::CacheFormat format{.type = kKvTypes.at(arguments.kv_dtype)};
    const int widest = std::ranges::max(arguments.rows);
    std::vector<std::int32_t> pages(context / format.page_tokens + 1);
    std::iota(pages.begin(), pages.end(), 0);
    page_table_ = runtime_.upload(pages);
    tokens_ = runtime_.allocate<std::int32_t>(widest);
    live_rows_ = runtime_.allocate<std::int32_t>(1);
    sequences_ = runtime_.allocate<everkernel::AttentionRow>(widest);
    hidden_ = runtime_.allocate<float>(std::size_t{1} * widest * model.info().hidden);
    logits_ = runtime_.allocate<float>(widest * vocabulary_);
    cache_ = runtime_.allocate<std::byte>(model.cache_bytes(pages.size(), format));
    states_ = runtime_.allocate<std::byte>(2 * model.info().state_bytes);
    state_rows_ = runtime_.allocate<everkernel::StateRow>(widest);
    workspace_ = runtime_.allocate<std::byte>(model.workspace_bytes(widest, format));

    std::vector<everkernel::Graph> graphs;
    for (const int rows : arguments.rows) {
      model.embed(graphs.emplace_back(), tokens_.slice(0, rows), hidden_);
      model.forward(graphs.back(), {.rows = rows,
                                    .hidden = hidden_,
                                    .sequences = sequences_,
                                    .page_table = page_table_,
                                    .cache = cache_,
                                    .workspace = workspace_,
                                    .live_rows = live_rows_.slice(0, rows == 1 ? 0 : 1),
                                    .logits = logits_,
                                    .cache_format = format,
                                    .states = states_,
                                    .state_rows = state_rows_,
                                    .tokens = tokens_});
    }
    programs_ = runtime_.compile(graphs);
  }

  /// The logits after each of `tokens`, of which the first is at `position`.
  std::vector<float> step(std::size_t program, Tokens tokens, int position) {
    runtime_.upload(state_rows_, next_state_rows(tokens.size(), position));
    std::vector<everkernel::AttentionRow> rows(sequences_.size(), {-1, 0});
    for (std::size_t i = 0; i < tokens.size(); ++i) rows[i].position = position++;
    runtime_.upload(sequences_, rows);
    runtime_.upload(tokens_, tokens);
    runtime_.upload(live_rows_, std::vector{static_cast<std::int32_t>(tokens.size())});
    runtime_.submit(programs_[program]).wait();
    return runtime_.download(logits_.slice(0, tokens.size() * vocabulary_));
  }

 private:
  /// A step reads one of the two recurrent states, and writes the other.
  std::vector<everkernel::StateRow> next_state_rows(std::size_t count, int position) {
    using everkernel::StateRow;
    std::vector<StateRow> rows(state_rows_.size());
    for (std::size_t i = 1; i < count; ++i) rows[i].from = StateRow::kRowBefore;
    if (position > 0) rows.front().from = latest_state_;
    latest_state_ = 1 - latest_state_;
    rows[count - 1].to = latest_state_;
    return rows;
  }

  everkernel::Runtime runtime_;
  std::size_t vocabulary_;
  Buffer<std::int32_t> page_table_, tokens_, live_rows_;
  Buffer<everkernel::AttentionRow> sequences_;
  Buffer<float> hidden_, logits_;
  Buffer<std::byte> cache_, states_, workspace_;
  Buffer<everkernel::StateRow> state_rows_;
  int latest_state_ = 0;
  std::vector<everkernel::Program> programs_;
};

/// Minus the logarithm of the token's probability.
double surprise(const float* logits, std::size_t vocabulary, std::int32_t token) {
  const float best = *std::max_element(logits, logits + vocabulary);
  double sum = 0;
  for (std::size_t i = 0; i < vocabulary; ++i) sum += std::exp(logits[i] - best);
  return std::log(sum) + best - logits[token];
}

nlohmann::ordered_json measure(const Arguments& arguments) {
  const everkernel::LoadOptions loading = load_options(arguments.loading);
  const everkernel::ModelInfo info = everkernel::Model::inspect(arguments.model, loading);
  const std::vector<std::int32_t> text = read_tokens(arguments.tokens, info.vocabulary);
  const std::size_t context = std::min<std::size_t>(std::min(arguments.context, info.context), text.size());
  LogitsFile dump(arguments.dump_logits);

  const everkernel::Runtime runtime({.device = kDevices.at(arguments.device)});
  const auto model = everkernel::Model::load(runtime, arguments.model, loading);
  Reader reader(model, arguments, static_cast<int>(context));

  double sum = 0;
  std::size_t predicted = 0, steps = 0;
  for (std::size_t start = 0; start < text.size(); start += context) {
    const Tokens passage = Tokens(text).subspan(start, std::min(context, text.size() - start));
    for (std::size_t at = 0; at + 1 < passage.size();) {
      const std::size_t program = steps++ % arguments.rows.size();
      const std::size_t count = std::min<std::size_t>(arguments.rows[program], passage.size() - 1 - at);
      const std::vector<float> logits = reader.step(program, passage.subspan(at, count), static_cast<int>(at));
      for (std::size_t row = 0; row < count; ++row, ++predicted) {
        sum += surprise(&logits[row * info.vocabulary], info.vocabulary, passage[++at]);
      }
      dump.write(logits);
    }
  }
  const double perplexity = std::exp(sum / static_cast<double>(predicted));
  if (!std::isfinite(perplexity)) throw everkernel::Error("The perplexity is not finite. Check the model's weights.");
  return {{"model", info.name},
          {"device_name", runtime.device().name},
          {"predicted_tokens", predicted},
          {"perplexity", perplexity}};
}

}  // namespace

int main(int argc, char** argv) {
  CLI::App app("Measures a model's perplexity on a text.");
  Arguments arguments;
  declare(app, arguments);
  CLI11_PARSE(app, argc, argv);
  try {
    const auto report = measure(arguments);
    if (arguments.json) {
      fmt::print("{}\n", report.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
    } else {
      fmt::print("{} on {}: perplexity {:.4f} over {} tokens\n", report["model"].get<std::string>(),
                 report["device_name"].get<std::string>(), report["perplexity"].get<double>(),
                 report["predicted_tokens"].get<std::size_t>());
    }
  } catch (const std::exception& error) {
    fmt::print(stderr, "perplexity: {}\n", error.what());
    return 1;
  }
}
