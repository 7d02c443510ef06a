#include "tests/kernels/attention/attention_reference.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace everkernel::test {
namespace {

double square(double value) { return value * value; }

void extend(Values& all, const Values& more) { all.insert(all.end(), more.begin(), more.end()); }

}  // namespace

std::ostream& operator<<(std::ostream& stream, const AttentionSetup& setup) {
  return stream << setup.shape.heads << " heads of " << setup.shape.head_dim << ", KvType "
                << static_cast<int>(setup.shape.kv_type) << ", window " << setup.window;
}

AttentionReference::AttentionReference(const AttentionSetup& setup, std::mt19937& engine) : setup_(setup) {
  const int dim = setup.shape.head_dim;
  for (int i = 0; i < dim / 2 && setup.rope; ++i)
    frequencies.push_back(rounded(std::pow(1e4, -(2 * i + 0.5) / dim), DataType::fp32));
  if (setup.norm) gains = random_values(engine, 2 * dim, 0.5, DataType::fp16);
  for (double& gain : gains) gain = rounded(gain + 1, DataType::fp32);
  if (setup.sinks) sinks = random_values(engine, setup.shape.heads, 4);
}

bool AttentionReference::is_coded() const {
  return setup_.shape.kv_type == KvType::fp8 || setup_.shape.kv_type == KvType::int8;
}

DataType AttentionReference::number_type() const {
  if (setup_.shape.kv_type == KvType::bf16) return DataType::bf16;
  return setup_.shape.kv_type == KvType::fp16 ? DataType::fp16 : setup_.shape.type;
}

Values AttentionReference::rotated(Values head, int position) const {
  const std::size_t half = frequencies.size();
  for (std::size_t i = 0; i < half; ++i) {
    const double cosine = std::cos(position * frequencies[i]), sine = std::sin(position * frequencies[i]);
    const double lower = std::exchange(head[i], head[i] * cosine - head[i + half] * sine);
    head[i + half] = head[i + half] * cosine + lower * sine;
  }
  return head;
}

Values AttentionReference::normalised(Values head, std::size_t first_gain) const {
  if (!setup_.norm) return head;
  const double mean = std::inner_product(head.begin(), head.end(), head.begin(), 0.0) / setup_.shape.head_dim;
  for (std::size_t i = 0; i < head.size(); ++i) head[i] *= gains[first_gain + i] / std::sqrt(mean + kEpsilon);
  return head;
}

Values AttentionReference::nearest_codes(Values head) const {
  const bool is_fp8 = setup_.shape.kv_type == KvType::fp8;
  const auto [least, most] = std::ranges::minmax(head);
  const double scale = std::max(-least, most) / (is_fp8 ? 448 : 127);
  for (double& value : head) {
    const double step = is_fp8 ? std::ldexp(scale, std::max(std::ilogb(value / scale), -6) - 3) : scale;
    value = std::round(value / step) * step;
  }
  return head;
}

AttentionReference::Row AttentionReference::random_row(int position, std::mt19937& engine) const {
  const AttentionShape& shape = setup_.shape;
  const std::size_t dim = shape.head_dim;
  Row row;
  for (int index = 0; index < shape.heads + 2 * shape.kv_heads; ++index) {
    const bool is_query = index < shape.heads, is_value = index >= shape.heads + shape.kv_heads;
    // Vectors differ in size, so that a wrong scale shows.
    Values given = random_values(engine, dim, 1.5 + static_cast<double>(engine() % 8) / 8);
    if (is_coded() && !is_query) {
      const Values codes = nearest_codes(given);
      for (std::size_t i = 0; i < dim; ++i) given[i] = std::lerp(codes[i], given[i], 0.9);
      if (!is_value) given = rotated(given, -position);
      for (std::size_t i = 0; i < dim; ++i) {
        given[i] = static_cast<float>(setup_.norm && !is_value ? given[i] / gains[dim + i] : given[i]);
      }
    }
    extend(row.qkv, given);

    Values result = is_value ? given : rotated(normalised(given, is_query ? 0 : dim), position);
    if (is_coded() && !is_query) result = nearest_codes(result);
    for (std::size_t i = 0; i < dim && is_value && !is_coded(); ++i) result[i] = rounded(result[i], number_type());
    extend(is_query ? row.queries : is_value ? row.token.values : row.token.keys, result);
  }
  return row;
}

// Queries, keys and weights may each be rounded to 16 bits. Those errors are independent, so they add as squares. The
// tolerance is four times the root of that sum, with every error taken at its largest.
std::vector<Expected> AttentionReference::attend(const Row& row, int head,
                                                 const std::vector<const Token*>& seen) const {
  const int dim = setup_.shape.head_dim;
  const int first = head / (setup_.shape.heads / setup_.shape.kv_heads) * dim;
  const double scale = setup_.scale != 0 ? setup_.scale : 1 / std::sqrt(dim);
  const double unit = roundoff(number_type()), cap = setup_.soft_cap;
  const double* query = &row.queries[head * dim];

  Values weights, variances;
  for (const Token* token : seen) {
    const double* key = &token->keys[first];
    double score = 0, squares = 1;
    for (int i = 0; i < dim; ++i) {
      const double term = scale * query[i] * key[i];
      score += term, squares += term * term;
    }
    weights.push_back(std::exp(cap == 0 ? score : cap * std::tanh(score / cap)));
    variances.push_back(square(unit) * squares);
  }
  const double total = std::accumulate(weights.begin(), weights.end(), setup_.sinks ? std::exp(sinks[head]) : 0.0);

  std::vector<Expected> result(dim, {0, 0});
  Expected* output = result.data();
  for (std::size_t t = 0; t < seen.size(); ++t) {
    const double weight = weights[t] / total, *value = &seen[t]->values[first];
    for (int i = 0; i < dim; ++i) output[i].value += weight * value[i];
  }
  for (std::size_t t = 0; t < seen.size(); ++t) {
    const double share = square(weights[t] / total), variance = variances[t], *value = &seen[t]->values[first];
    for (int i = 0; i < dim; ++i) {
      const double apart = value[i] - output[i].value, rounding = unit * value[i];
      output[i].tolerance += share * (variance * apart * apart + rounding * rounding);
    }
  }
  // The floor is for weights and results among fp16's subnormals.
  for (auto& [value, tolerance] : result) {
    tolerance = 4 * std::sqrt(tolerance) + roundoff(setup_.shape.type) * std::abs(value) + 1e-6;
  }
  return result;
}

}  // namespace everkernel::test
