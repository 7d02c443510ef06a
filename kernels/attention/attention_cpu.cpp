#include "kernels/attention/attention_cpu.hpp"

#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/built_in.hpp"

namespace everkernel::detail {
namespace {

/// One KV head of one row.
template <class T, class Arguments>
class Unit {
 public:
  Unit(const CacheLayout& layout, const Arguments& arguments, int row, int kv_head)
      : layout_(layout), arguments_(arguments), row_(row), kv_head_(kv_head), position_(arguments.rows[row].position) {}

  void append(T* cache) const {
    if (position_ < 0) return;
    T* leaf = cache + leaf_of(position_);
    for (const bool is_value : {false, true}) {
      const auto values = head(layout_.heads + (is_value ? layout_.kv_heads : 0) + kv_head_, !is_value);
      for (unsigned i = 0; i < values.size(); ++i)
        leaf[layout_.index(is_value, position_ % kPageTokens, i)] = T(values[i]);
    }
  }

  void attend() const {
    if (position_ < 0) return;
    const std::size_t size = layout_.head_dim;
    const std::vector<float> keys = gather(false);
    const std::vector<float> values = gather(true);
    for (int index = kv_head_ * layout_.group(); index < (kv_head_ + 1) * layout_.group(); ++index) {
      const std::vector<float> query = head(index, true);
      std::vector<float> scores(position_ + 1);
      for (std::size_t token = 0; token < scores.size(); ++token) {
        for (std::size_t i = 0; i < size; ++i) scores[token] += query[i] * keys[token * size + i];
        scores[token] *= arguments_.scale;
      }
      const float peak = std::ranges::max(scores);
      float total = 0;
      std::vector<float> sums(size);
      for (std::size_t token = 0; token < scores.size(); ++token) {
        const float weight = std::exp(scores[token] - peak);
        total += weight;
        for (std::size_t i = 0; i < size; ++i) sums[i] += weight * values[token * size + i];
      }
      T* output = arguments_.output.template as<T>() + (row_ * layout_.heads + index) * size;
      std::ranges::transform(sums, output, [&](float sum) { return T(sum / total); });
    }
  }

 private:
  [[nodiscard]] std::size_t leaf_of(int token) const {
    const std::int64_t entry = std::int64_t{arguments_.rows[row_].first_page} + token / kPageTokens;
    require_range("An index into the page table", entry, 0,
                  static_cast<std::int64_t>(arguments_.page_table.size()) - 1);
    const auto pages = static_cast<std::int64_t>(arguments_.cache.bytes() / sizeof(T) / layout_.leaf(1, 0));
    require_range("A page in the page table", arguments_.page_table[entry], 0, pages - 1);
    return layout_.leaf(arguments_.page_table[entry], kv_head_);
  }

  /// Padded, and rounded to T.
  [[nodiscard]] std::vector<float> head(int index, bool turns) const {
    std::vector<float> values(layout_.padded_dim());
    std::copy_n(&arguments_.qkv[layout_.qkv_index(row_, index)], layout_.head_dim, values.begin());
    const std::size_t half = turns ? arguments_.frequencies.size() : 0;
    for (std::size_t i = 0; i < half; ++i) {
      const float angle = static_cast<float>(position_) * arguments_.frequencies[i];
      const float lower = values[i];
      values[i] = lower * std::cos(angle) - values[i + half] * std::sin(angle);
      values[i + half] = values[i + half] * std::cos(angle) + lower * std::sin(angle);
    }
    for (float& value : values) value = static_cast<float>(T(value));
    return values;
  }

  /// [position + 1][head_dim]
  [[nodiscard]] std::vector<float> gather(bool is_value) const {
    std::vector<float> values(std::size_t{1} * (position_ + 1) * layout_.head_dim);
    auto to = values.begin();
    for (int token = 0; token <= position_; ++token) {
      const T* leaf = arguments_.cache.template as<const T>() + leaf_of(token);
      for (int i = 0; i < layout_.head_dim; ++i)
        *to++ = static_cast<float>(leaf[layout_.index(is_value, token % kPageTokens, i)]);
    }
    return values;
  }

  const CacheLayout& layout_;
  const Arguments& arguments_;
  int row_;
  int kv_head_;
  int position_;
};

}  // namespace

void append_on_cpu(const CacheLayout& layout, DataType type, const AppendArguments& arguments, Tile tile) {
  with_type(type, [&]<class T>(T) {
    for (int kv_head = 0; kv_head < layout.kv_heads; ++kv_head) {
      Unit<T, AppendArguments>(layout, arguments, static_cast<int>(tile.index), kv_head)
          .append(arguments.cache.as<T>());
    }
  });
}

void attend_on_cpu(const CacheLayout& layout, DataType type, const AttentionArguments& arguments, Tile tile) {
  with_type(type, [&]<class T>(T) {
    for (std::size_t index = tile.index; index < arguments.rows.size() * layout.kv_heads; index += tile.count) {
      const auto [row, kv_head] = std::div(static_cast<int>(index), layout.kv_heads);
      const Unit<T, AttentionArguments> unit(layout, arguments, row, kv_head);
      if (!arguments.appended.empty()) unit.append(arguments.appended.as<T>());
      unit.attend();
    }
  });
}

}  // namespace everkernel::detail
