#include "tests/kernels/attention/attention_trial.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace everkernel::test {
namespace {

Values frequencies(int head_dim) {
  Values values(head_dim / 2);
  for (int i = 0; i < head_dim / 2; ++i) values[i] = rounded(std::pow(1e4, -2.0 * i / head_dim), DataType::fp32);
  return values;
}

std::vector<std::int32_t> shuffled_pages(int pages, std::mt19937& engine) {
  std::vector<std::int32_t> table(pages);
  std::iota(table.begin(), table.end(), 0);
  std::ranges::shuffle(table, engine);
  return table;
}

std::size_t qkv_width(const AttentionShape& shape) { return (shape.heads + 2 * shape.kv_heads) * shape.head_dim; }

double square(double value) { return value * value; }

}  // namespace

AttentionTrial::AttentionTrial(const Runtime& runtime, const AttentionShape& shape, int pages, bool rope, float scale)
    : runtime_(runtime),
      shape_(shape),
      scale_(scale),
      engine_(shape.heads + pages),
      frequencies_(frequencies(rope ? shape.head_dim : 0)),
      page_table_(shuffled_pages(pages, engine_)),
      frequencies_buffer_(runtime, frequencies_),
      qkv_buffer_(runtime, kMaxRows * qkv_width(shape)),
      cache_buffer_(runtime, pages * page_bytes(shape) / 2, shape.type, 16),
      scratch_buffer_(runtime, Values(attention_scratch_bytes(shape, kMaxRows) / sizeof(float))),
      output_buffer_(runtime, kMaxRows * shape.heads * shape.head_dim, shape.type),
      page_table_buffer_(runtime_.upload(page_table_)),
      rows_buffer_(runtime_.allocate<AttentionRow>(kMaxRows)) {}

Attention AttentionTrial::description(int rows) const {
  return {.shape = shape_,
          .rows = rows,
          .qkv = qkv_buffer_.floats(),
          .sequences = rows_buffer_,
          .page_table = page_table_buffer_,
          .cache = cache_buffer_.bytes(),
          .output = output_buffer_.bytes(),
          .scratch = scratch_buffer_.bytes(),
          .rope_frequencies = frequencies_buffer_.floats(),
          .scale = scale_};
}

::testing::AssertionResult AttentionTrial::step(const std::vector<AttentionRow>& rows) {
  output_buffer_.poison();
  append(rows);
  std::vector<Expected> expected(kMaxRows * shape_.heads * shape_.head_dim);
  for (int row = 0; row < std::ssize(rows); ++row) {
    for (int query_head = 0; query_head < shape_.heads && rows[row].position >= 0; ++query_head) {
      std::ranges::copy(attend(row, query_head), &expected[(row * shape_.heads + query_head) * shape_.head_dim]);
    }
  }
  cache_buffer_.read();
  scratch_buffer_.read();
  return matches(output_buffer_.read(), expected)
         << " (" << shape_.heads << " heads of " << shape_.head_dim << ", " << rows.size() << " rows from position "
         << rows[0].position << ", " << (frequencies_.empty() ? "no " : "") << "RoPE, " << runtime_.device().sms
         << " SMs)";
}

void AttentionTrial::fill(int first_page, int tokens) {
  for (int first = 0; first < tokens; first += kMaxRows) {
    std::vector<AttentionRow> rows;
    for (int token = first; token < first + kMaxRows; ++token) {
      rows.push_back({token < tokens ? token % kPageTokens : -1, first_page + token / kPageTokens});
    }
    append(rows);
  }
}

bool AttentionTrial::repeats() {
  const Span<std::uint16_t> output = output_buffer_.bytes().as<std::uint16_t>();
  const std::vector<std::uint16_t> before = runtime_.download(output);
  output_buffer_.poison();
  submit();
  return runtime_.download(output) == before;
}

void AttentionTrial::copy_page(int from, int to) {
  const std::size_t bytes = page_bytes(shape_);
  const Span<void> cache = cache_buffer_.bytes();
  runtime_.copy(cache.slice(page_table_[to] * bytes, bytes), cache.slice(page_table_[from] * bytes, bytes));
  for (int token = 0; token < kPageTokens; ++token) tokens_[slot(to, token)] = tokens_[slot(from, token)];
}

void AttentionTrial::append(const std::vector<AttentionRow>& rows) {
  rows_ = rows;
  qkv_ = random_values(engine_, rows.size() * qkv_width(shape_), 2);
  runtime_.upload(rows_buffer_, rows);
  qkv_buffer_.write(qkv_);
  submit();

  for (int row = 0; row < std::ssize(rows); ++row) {
    if (rows[row].position < 0) continue;
    Token token;
    for (int index = shape_.heads; index < shape_.heads + shape_.kv_heads; ++index) {
      for (const double key : head(row, index, true)) token.keys.push_back(key);
      for (const double value : head(row, index + shape_.kv_heads, false)) {
        token.values.push_back(rounded(value, shape_.type));
      }
    }
    tokens_[slot(rows[row].first_page, rows[row].position)] = std::move(token);
  }
}

void AttentionTrial::submit() {
  for (const Task& task : attention(description(static_cast<int>(rows_.size())))) runtime_.submit(task);
}

int AttentionTrial::slot(int first_page, int position) const {
  return page_table_.at(first_page + position / kPageTokens) * kPageTokens + position % kPageTokens;
}

Values AttentionTrial::head(int row, int index, bool rotate) const {
  const double* given = &qkv_[row * qkv_width(shape_) + index * shape_.head_dim];
  Values values(given, given + shape_.head_dim);
  const std::size_t half = frequencies_.size();
  for (std::size_t i = 0; i < half && rotate; ++i) {
    const double angle = rows_[row].position * frequencies_[i];
    values[i] = given[i] * std::cos(angle) - given[i + half] * std::sin(angle);
    values[i + half] = given[i + half] * std::cos(angle) + given[i] * std::sin(angle);
  }
  return values;
}

// Queries, keys and weights may each be rounded to 16 bits, and an angle to 24. Those errors are independent, so they
// add as squares. The tolerance is four times the root of that sum, with every error taken at its largest.
std::vector<Expected> AttentionTrial::attend(int row, int query_head) const {
  const auto [position, first_page] = rows_[row];
  const int dim = shape_.head_dim;
  const int first = query_head / (shape_.heads / shape_.kv_heads) * dim;
  const double scale = scale_ != 0 ? scale_ : 1 / std::sqrt(dim);
  const double unit = roundoff(shape_.type);
  const double factor_error = unit + position * roundoff(DataType::fp32);
  const Values query = head(row, query_head, true);

  Values weights, variances;
  for (int t = 0; t <= position; ++t) {
    const double* key = &tokens_.at(slot(first_page, t)).keys[first];
    double score = 0;
    double variance = square(unit);
    for (int i = 0; i < dim; ++i) {
      score += scale * query[i] * key[i];
      variance += square(factor_error * scale * query[i] * key[i]);
    }
    weights.push_back(std::exp(score));
    variances.push_back(variance);
  }
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);

  std::vector<Expected> output(dim, {0, 0});
  for (int t = 0; t <= position; ++t) {
    const double* value = &tokens_.at(slot(first_page, t)).values[first];
    for (int i = 0; i < dim; ++i) output[i].value += weights[t] / total * value[i];
  }
  for (int t = 0; t <= position; ++t) {
    const double* value = &tokens_.at(slot(first_page, t)).values[first];
    for (int i = 0; i < dim; ++i) {
      output[i].tolerance +=
          square(weights[t] / total) * (variances[t] * square(value[i] - output[i].value) + square(unit * value[i]));
    }
  }
  // The floor is for weights and results among fp16's subnormals.
  for (auto& [value, tolerance] : output) tolerance = 4 * std::sqrt(tolerance) + unit * std::abs(value) + 1e-6;
  return output;
}

}  // namespace everkernel::test
