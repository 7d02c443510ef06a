#include "tests/runtime/decode/fixture.hpp"

#include <everkernel/sampling.hpp>

#include <cmath>
#include <numeric>
#include <random>

namespace everkernel::test {
namespace {

constexpr int kHidden = CheckpointShape{}.hidden;
constexpr int kRows = 32;

/// Steps of different row counts add in different orders, which now and then moves an activation, or a key in the
/// cache, by one place. A wrong token or page moves the logits by most of their size.
constexpr double kGpuTolerance = 0x1p-5;

/// In bf16 the GPU's narrow and wide steps round every normalised activation differently, and in so small a model that
/// alone comes close to the tolerance.
CheckpointShape for_executor(CheckpointShape shape, bool on_gpu) {
  if (on_gpu) shape.type = DataType::fp16;
  return shape;
}

bool agree(const std::vector<float>& actual, const std::vector<float>& expected, double tolerance) {
  if (actual.size() != expected.size()) return false;
  double error = 0;
  double size = 0;
  for (std::size_t i = 0; i < actual.size(); ++i) {
    error += std::pow(actual[i] - expected[i], 2);
    size += std::pow(expected[i], 2);
  }
  return std::sqrt(error) <= tolerance * std::sqrt(size);
}

bool has_probabilities(const Token& token, const SamplingResult& result) {
  const auto near = [](float one, float other) { return std::abs(one - other) <= 1e-4F; };
  const auto same = [&](const TopToken& one, const TopToken& other) {
    return one.token == other.token && near(one.log_probability, other.log_probability);
  };
  return near(token.log_probability, result.log_probability) &&
         std::ranges::equal(token.top, std::span(result.top, result.top_count), same);
}

}  // namespace

Ids random_ids(std::size_t count, std::uint32_t seed) {
  std::mt19937 random(seed);
  Ids ids(count);
  for (std::int32_t& id : ids) id = static_cast<std::int32_t>(random() % kVocabulary);
  return ids;
}

Ids join(Ids first, const Ids& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Ids ids_of(const std::vector<Token>& tokens) { return {tokens.begin(), tokens.end()}; }

Mask mask_of(const Ids& allowed) {
  Mask mask(mask_words(kVocabulary));
  for (const std::int32_t id : allowed) mask[id / 32] |= 1U << id % 32;
  return mask;
}

std::vector<Token> read_all(Request request) {
  std::vector<Token> tokens;
  for (const Token& token : request) tokens.push_back(token);
  return tokens;
}

std::vector<float> embedding_for(std::int32_t id) {
  std::vector<float> row(kHidden);
  for (int i = 0; i < kHidden; ++i) row[i] = std::sin(static_cast<float>(id * (i * i + 1)));
  return row;
}

Input input_of(const Ids& items) {
  Input input;
  for (const std::int32_t& id : items) id < 0 ? input.add_embeddings(embedding_for(id)) : input.add_ids({&id, 1});
  return input;
}

Oracle::Oracle(const Model& model, const CacheFormat& format) : runtime_(model.runtime()) {
  const auto allocate = [&]<class T>(Buffer<T>& buffer, std::size_t size) { buffer = runtime_.allocate<T>(size); };
  Ids pages(model.info().context / format.page_tokens + 1);
  std::iota(pages.begin(), pages.end(), 0);
  page_table_ = runtime_.upload(pages);
  allocate(tokens_, kRows);
  allocate(live_rows_, 1);
  allocate(rows_, kRows);
  allocate(cache_, model.cache_bytes(pages.size(), format));
  allocate(states_, 2 * model.info().state_bytes);
  allocate(state_rows_, kRows);
  allocate(workspace_, model.workspace_bytes(kRows, format));
  allocate(scratch_, sampling_scratch_bytes());
  allocate(hidden_, kRows * kHidden);
  allocate(final_hidden_, kRows * kHidden);
  allocate(logits_, kRows * kVocabulary);
  allocate(bias_, kRows * kVocabulary);
  allocate(counts_, kRows * kVocabulary);
  allocate(mask_, kRows * mask_words(kVocabulary));
  allocate(request_, kRows);
  allocate(result_, kRows);

  std::array<Graph, 2> graphs;
  model.embed(graphs[0], tokens_, hidden_);
  ForwardStep step{kRows, hidden_, rows_, page_table_, cache_, workspace_, live_rows_, logits_, final_hidden_, format};
  step.states = states_;
  step.state_rows = state_rows_;
  model.forward(graphs[0], step);
  graphs[1].add(sample({kRows, kVocabulary, logits_, request_, result_, scratch_, counts_, bias_, mask_}));
  const std::vector<Program> programs = runtime_.compile(graphs);
  forward_ = programs[0];
  choose_ = programs[1];
}

std::vector<Token> Oracle::forward(const Ids& items, std::size_t first) {
  std::vector<Token> outputs;
  for (std::size_t start = 0; start < items.size(); start += kRows) {
    const std::span chunk = std::span(items).subspan(start, std::min<std::size_t>(kRows, items.size() - start));
    std::vector<AttentionRow> rows(kRows, {-1, 0});
    for (std::size_t i = 0; i < chunk.size(); ++i) {
      rows[i].position = static_cast<std::int32_t>(start + i);
      if (chunk[i] < 0) runtime_.upload(hidden_.slice(i * kHidden), embedding_for(chunk[i]));
    }
    runtime_.upload(tokens_, join({chunk.begin(), chunk.end()}, Ids(kRows - chunk.size(), -1)));
    runtime_.upload(rows_, rows);
    // The chunks take turns with two recurrent states.
    std::vector<StateRow> states(chunk.size(), {.from = StateRow::kRowBefore});
    const auto written = static_cast<std::int32_t>(start / kRows % 2);
    states.front().from = start == 0 ? StateRow::kNone : 1 - written;
    states.back().to = written;
    states.resize(kRows);
    runtime_.upload(state_rows_, states);
    runtime_.upload(live_rows_, Ids{static_cast<std::int32_t>(chunk.size())});
    runtime_.submit(forward_).wait();
    for (std::size_t i = std::max(first, start) - start; i < chunk.size(); ++i) {
      outputs.push_back({.logits = runtime_.download(logits_.slice(i * kVocabulary, kVocabulary)),
                         .hidden = runtime_.download(final_hidden_.slice(i * kHidden, kHidden))});
    }
  }
  return outputs;
}

void Oracle::write_row(int row, const Choice& choice, std::size_t prompt_length, const RequestOptions& options) {
  const auto& [logits, items, answer] = choice;
  std::vector<std::uint32_t> counts(kVocabulary);
  for (std::size_t i = 0; i < items.size(); ++i) {
    if (items[i] >= 0) counts[items[i]] = i < prompt_length ? kInPrompt : counts[items[i]] + 1;
  }
  std::vector<float> bias(kVocabulary);
  for (const auto& [id, value] : options.logit_bias) bias[id] = value;
  Mask mask = options.allowed.empty() ? Mask(mask_words(kVocabulary), ~0U) : options.allowed;
  for (std::size_t i = 0; i < answer.allowed.size(); ++i) mask[i] &= answer.allowed[i];

  const bool filters = options.top_k > 0 || options.top_p < 1 || options.min_p > 0;
  const float temperature = options.temperature.value_or(filters ? 1 : 0);
  const SamplingRow request{
      .parameters = {temperature, options.top_k, options.top_p, options.min_p, options.repetition_penalty,
                     options.presence_penalty, options.frequency_penalty},
      .position = static_cast<std::int32_t>(items.size()),
      .seed = temperature == 0 ? 0 : options.seed.value(),
      .forced_token = answer.token.value_or(-1),
      .top_count = options.top_count,
      .slot = row,
      .use_counts = true,
      .use_bias = true,
      .use_mask = true,
      .log_probability = options.log_probability};
  runtime_.upload(request_.slice(row), std::span(&request, 1));
  runtime_.upload(logits_.slice(row * logits.size()), logits);
  runtime_.upload(counts_.slice(row * counts.size()), counts);
  runtime_.upload(bias_.slice(row * bias.size()), bias);
  runtime_.upload(mask_.slice(row * mask.size()), mask);
}

std::vector<SamplingResult> Oracle::choose(std::span<const Choice> choices, std::size_t prompt_length,
                                           const RequestOptions& options) {
  std::vector<SamplingResult> results;
  while (results.size() < choices.size()) {
    const int rows = std::min(kRows, static_cast<int>(choices.size() - results.size()));
    runtime_.upload(request_, std::vector<SamplingRow>(kRows, {.skip = true}));
    for (int row = 0; row < rows; ++row) write_row(row, choices[results.size() + row], prompt_length, options);
    runtime_.submit(choose_).wait();
    std::ranges::copy(runtime_.download(result_.slice(0, rows)), std::back_inserter(results));
  }
  return results;
}

void DecoderTest::SetUp() {
  OnBothExecutors::SetUp();
  if (!IsSkipped()) model = load(make_runtime(on_gpu() ? 0 : 2));
}

Model DecoderTest::load(const Runtime& runtime, const CheckpointShape& shape) {
  return Model::load(runtime, TinyCheckpoint(for_executor(shape, on_gpu())).folder());
}

Decoder DecoderTest::make_decoder(DecoderOptions options) {
  options.final_hidden = true;
  if (options.max_running == 0) options.max_running = 32;
  format_ = options.cache_format;
  oracle_.reset();
  return Decoder(*model, options);
}

void DecoderTest::load_with_windows(const CheckpointShape& shape, int window, const std::vector<bool>& slides) {
  std::string types;
  for (const bool sliding : slides) types += sliding ? R"(,"sliding_attention")" : R"(,"full_attention")";
  const TinyCheckpoint checkpoint(for_executor(shape, on_gpu()));
  checkpoint.edit_config(R"({"model_type": "mistral", "sliding_window": )" + std::to_string(window) +
                             R"(, "layer_types": [)" + types.substr(1) + "]}",
                         {"architectures"});
  model = Model::load(model->runtime(), checkpoint.folder());
}

::testing::AssertionResult DecoderTest::as_if_alone(const Ids& prompt, const RequestOptions& options,
                                                    const std::vector<Token>& tokens,
                                                    const std::vector<Answer>& answers) {
  if (tokens.empty()) return ::testing::AssertionFailure() << "There are no tokens";
  if (!oracle_) oracle_.emplace(*model, format_);
  Ids computed = join(prompt, ids_of(tokens));
  computed.pop_back();
  const std::vector<Token> alone = oracle_->forward(computed, prompt.size() - 1);
  std::vector<Oracle::Choice> choices;
  for (Ids items = prompt; const Token& token : tokens) {
    const std::size_t i = choices.size();
    choices.push_back(
        {options.keep_logits ? token.logits : alone[i].logits, items, answers.empty() ? Answer{} : answers[i]});
    items.push_back(token);
  }
  const std::vector<SamplingResult> results = oracle_->choose(choices, prompt.size(), options);

  const double tolerance = on_gpu() ? kGpuTolerance : 0;
  for (std::size_t i = 0; i < tokens.size(); ++i) {
    const Token& token = tokens[i];
    const auto wrong = [&](const char* what) {
      return ::testing::AssertionFailure() << "New token " << i << ", after " << prompt.size() << ", has " << what;
    };
    if (options.keep_logits && !agree(token.logits, alone[i].logits, tolerance)) return wrong("other logits");
    if (options.keep_hidden && !agree(token.hidden, alone[i].hidden, tolerance)) return wrong("another hidden state");
    if (on_gpu() && !options.keep_logits) continue;
    const SamplingResult& result = results[i];
    if (token.id != result.token) return wrong("the id ") << token.id << " instead of " << result.token;
    if (!has_probabilities(token, result)) return wrong("other log-probabilities");
  }
  return ::testing::AssertionSuccess();
}

::testing::AssertionResult DecoderTest::scored_as_if_alone(const Ids& items, std::size_t earlier,
                                                           const RequestOptions& options,
                                                           const std::vector<Token>& scores) {
  const std::size_t first = std::max<std::size_t>(earlier, 1);
  if (scores.size() != items.size() - first) return ::testing::AssertionFailure() << scores.size() << " scores";
  if (!oracle_) oracle_.emplace(*model, format_);
  const std::vector<Token> alone = oracle_->forward(items, first - 1);
  std::vector<Oracle::Choice> choices;
  choices.reserve(scores.size());
  for (std::size_t i = 0; i < scores.size(); ++i) {
    choices.push_back({alone[i].logits, {}, {.token = std::max(items[first + i], 0)}});
  }
  const auto results = oracle_->choose(choices, 0, {.log_probability = true, .top_count = options.top_count});

  for (std::size_t i = 0; i < scores.size(); ++i) {
    const Token& score = scores[i];
    bool is_right = score.id == std::max(items[first + i], -1);
    if (score.id >= 0 && on_gpu()) {
      // Both the logit and the sum that it is divided by may be off.
      const float largest = std::abs(std::ranges::max(alone[i].logits, {}, [](float each) { return std::abs(each); }));
      is_right &= std::abs(score.log_probability - results[i].log_probability) <= 2 * kGpuTolerance * largest;
      is_right &= std::ssize(score.top) == options.top_count;
    } else if (score.id >= 0) {
      is_right &= has_probabilities(score, results[i]);
    }
    if (!is_right) return ::testing::AssertionFailure() << "The score of position " << first + i << " is wrong";
  }
  return ::testing::AssertionSuccess();
}

}  // namespace everkernel::test
