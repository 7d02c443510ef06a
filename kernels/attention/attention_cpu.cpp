#include "kernels/attention/attention_cpu.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <limits>
#include <numeric>
#include <vector>

#include "kernels/built_in.hpp"
#include "kernels/common/tiled.hpp"
#include "kernels/gemm/packed_layout.hpp"

namespace everkernel::detail {
namespace {

/// Rows that decode the cache once between them.
constexpr int kBandRows = 16;

template <class T>
T read(const std::byte* at) {
  T value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

template <class T>
void write(std::byte* at, T value) {
  std::memcpy(at, &value, sizeof value);
}

/// One KV head of a step. T is what queries, and a 16-bit cache, are rounded to.
template <class T>
class KvHead {
 public:
  KvHead(const CacheLayout& layout, const RareAttentionArguments& arguments, int index)
      : layout_(layout), arguments_(arguments), operands_(arguments.operands), index_(index) {}

  void append(int row) const {
    const AttentionRow place = operands_.rows[row];
    put(row, operands_.appended.as<std::byte>() + leaf_of(place, operands_.appended.bytes()),
        place.position % kLeafTokens);
  }

  void attend(const Band& band, DataType type) const {
    const Context context = gather(band);
    for (int row = band.first_row; row < band.first_row + band.rows; ++row) {
      const std::vector<int> seen = seen_by(row, context);
      for (int head = index_ * layout_.group(); head < (index_ + 1) * layout_.group(); ++head) {
        store(row, head, mix(scores(row, head, context), seen, head, context), type);
      }
    }
  }

 private:
  /// The tokens from `begin` on.
  struct Context {
    int begin;
    std::vector<int> rows;      // The row that each comes from, or -1 for the cache.
    std::vector<float> keys;    // [head_dim][tokens]
    std::vector<float> values;  // [tokens][head_dim]
  };

  [[nodiscard]] std::size_t leaf_of(AttentionRow token, std::size_t cache_bytes) const {
    const std::int64_t entry = std::int64_t{token.first_page} + token.position / layout_.page_tokens;
    require_range("An index into the page table", entry, 0, static_cast<std::int64_t>(operands_.page_table.size()) - 1);
    const auto pages = static_cast<std::int64_t>(cache_bytes / layout_.leaf(1, 0, 0));
    require_range("A page in the page table", operands_.page_table[entry], 0, pages - 1);
    return layout_.leaf(operands_.page_table[entry], index_, token.position);
  }

  [[nodiscard]] bool is_hidden(int other, int row) const {
    return !arguments_.tree.empty() && other < row && (arguments_.tree[row] >> other & 1) == 0 &&
           operands_.rows[other].position >= 0 && operands_.rows[other].first_page == operands_.rows[row].first_page;
  }

  /// The row's position along its own branch of the tree.
  [[nodiscard]] int depth(int row) const {
    int position = operands_.rows[row].position;
    for (int other = 0; other < row && !arguments_.tree.empty(); ++other) position -= is_hidden(other, row) ? 1 : 0;
    return position;
  }

  /// A head of qkv after the norm and RoPE.
  [[nodiscard]] std::vector<float> prepared(int row, int head) const {
    const float* given = &operands_.qkv[layout_.qkv_index(row, head)];
    std::vector<float> values(given, given + layout_.head_dim);
    if (head >= layout_.heads + layout_.kv_heads) return values;
    if (!operands_.gains.empty()) {
      const float squares = std::inner_product(values.begin(), values.end(), values.begin(), 0.0F);
      const float factor = 1 / std::sqrt(squares / static_cast<float>(layout_.head_dim) + operands_.norm_epsilon);
      const float* gains = &operands_.gains[head < layout_.heads ? 0 : layout_.head_dim];
      for (std::size_t i = 0; i < values.size(); ++i) values[i] *= factor * gains[i];
    }
    const std::size_t half = operands_.frequencies.size();
    const double position = depth(row);
    for (std::size_t i = 0; i < half; ++i) {
      const double angle = position * operands_.frequencies[i];
      const auto cosine = static_cast<float>(std::cos(angle)), sine = static_cast<float>(std::sin(angle));
      const float lower = values[i];
      values[i] = lower * cosine - values[i + half] * sine;
      values[i + half] = values[i + half] * cosine + lower * sine;
    }
    return values;
  }

  void put(int row, std::byte* leaf, int slot) const {
    for (const bool is_value : {false, true}) {
      const std::vector<float> values = prepared(row, layout_.heads + (is_value ? layout_.kv_heads : 0) + index_);
      std::byte* to = leaf + layout_.vector(is_value, slot);
      if (!layout_.is_coded()) {
        for (unsigned i = 0; i < values.size(); ++i) write(to + number_offset(i), T(values[i]));
        continue;
      }
      float largest = kLeastScale;
      for (const float value : values) largest = std::max(largest, std::abs(value));
      const float scale = largest / largest_code(layout_.type);
      write(leaf + layout_.scale(is_value, slot), scale);
      for (unsigned i = 0; i < values.size(); ++i) {
        to[code_offset(i)] = static_cast<std::byte>(encode(layout_.type, values[i] / scale));
      }
    }
  }

  void get(const std::byte* leaf, bool is_value, int slot, float* to, std::size_t stride) const {
    const std::byte* from = leaf + layout_.vector(is_value, slot);
    if (!layout_.is_coded()) {
      for (int i = 0; i < layout_.head_dim; ++i) to[i * stride] = static_cast<float>(read<T>(from + number_offset(i)));
      return;
    }
    const auto scale = read<float>(leaf + layout_.scale(is_value, slot));
    for (int i = 0; i < layout_.head_dim; ++i) {
      const auto code = read<std::uint8_t>(from + code_offset(i));
      to[i * stride] = scale * (layout_.type == KvType::fp8 ? e4m3_value(code) / 256
                                                            : static_cast<float>(static_cast<std::int8_t>(code)) / 64);
    }
  }

  [[nodiscard]] int end_seen_by(int row) const {
    int last = operands_.rows[row].position;
    for (std::size_t other = 0; arguments_.both_ways && other < operands_.rows.size(); ++other) {
      const auto [position, first_page] = operands_.rows[other];
      if (first_page == operands_.rows[row].first_page) last = std::max(last, position);
    }
    return last + 1;
  }

  [[nodiscard]] Context gather(const Band& band) const {
    int least = band.first.position;
    for (int i = 0; i < band.rows; ++i) least = std::min(least, depth(band.first_row + i));
    const int begin = std::max(0, least - operands_.window + 1), end = end_seen_by(band.first_row + band.rows - 1);
    const std::size_t tokens = end - begin, size = layout_.head_dim;
    Context context{begin, std::vector(tokens, -1), std::vector<float>(tokens * size),
                    std::vector<float>(tokens * size)};

    // Other tiles are appending the step's own tokens at this moment.
    for (std::size_t row = 0; row < operands_.rows.size() && !operands_.appended.empty(); ++row) {
      const auto [position, first_page] = operands_.rows[row];
      if (first_page == band.first.first_page && position >= begin && position < end) {
        context.rows[position - begin] = static_cast<int>(row);
      }
    }
    std::vector<std::byte> fresh(layout_.leaf_bytes());
    for (std::size_t i = 0; i < tokens; ++i) {
      const AttentionRow token{begin + static_cast<int>(i), band.first.first_page};
      const int slot = token.position % kLeafTokens;
      if (context.rows[i] >= 0) put(context.rows[i], fresh.data(), slot);
      const std::byte* leaf = context.rows[i] >= 0
                                  ? fresh.data()
                                  : operands_.cache.as<const std::byte>() + leaf_of(token, operands_.cache.bytes());
      get(leaf, false, slot, &context.keys[i], tokens);
      get(leaf, true, slot, &context.values[i * size], 1);
    }
    return context;
  }

  [[nodiscard]] std::vector<int> seen_by(int row, const Context& context) const {
    std::vector<int> seen;
    const int oldest = depth(row) - operands_.window + 1;
    for (int i = 0, end = end_seen_by(row); context.begin + i < end; ++i) {
      const int other = context.rows[i];
      if (other < 0 ? context.begin + i >= oldest : depth(other) >= oldest && !is_hidden(other, row)) seen.push_back(i);
    }
    return seen;
  }

  [[nodiscard]] std::vector<float> scores(int row, int head, const Context& context) const {
    const std::size_t tokens = context.rows.size();
    std::vector<float> result(tokens);
    float* sums = result.data();
    const float* keys = context.keys.data();
    for (const float element : prepared(row, head)) {
      const auto query = static_cast<float>(T(element));
      for (std::size_t token = 0; token < tokens; ++token) sums[token] += query * keys[token];
      keys += tokens;
    }
    const float cap = arguments_.soft_cap;
    for (float& score : result) {
      score = cap == 0 ? score * operands_.scale : cap * std::tanh(score * operands_.scale / cap);
    }
    return result;
  }

  [[nodiscard]] std::vector<float> mix(const std::vector<float>& scores, const std::vector<int>& seen, int head,
                                       const Context& context) const {
    const float sink = arguments_.sinks.empty() ? -std::numeric_limits<float>::infinity() : arguments_.sinks[head];
    float peak = sink;
    for (const int token : seen) peak = std::max(peak, scores[token]);
    float total = std::exp(sink - peak);
    const std::size_t size = layout_.head_dim;
    std::vector<float> result(size);
    float* sums = result.data();
    for (const int token : seen) {
      const float weight = std::exp(scores[token] - peak);
      const float* values = &context.values[token * size];
      total += weight;
      for (std::size_t i = 0; i < size; ++i) sums[i] += weight * values[i];
    }
    for (float& sum : result) sum /= total;
    return result;
  }

  void store(int row, int head, const std::vector<float>& values, DataType type) const {
    const auto rows = static_cast<int>(operands_.rows.size());
    with_type(type, [&]<class Output>(Output /*element*/) {
      for (int i = 0; i < layout_.head_dim; ++i) {
        const unsigned column = head * layout_.head_dim + i;
        const std::size_t index =
            operands_.tiled_output ? tiled_index(row, column, rows) : row * layout_.heads * layout_.head_dim + column;
        operands_.output.as<Output>()[index] = Output(values[i]);
      }
    });
  }

  const CacheLayout& layout_;
  const RareAttentionArguments& arguments_;
  const AttentionOperands& operands_;
  int index_;
};

/// Deals out each KV head of each band, and appends the band's rows if the task does.
template <class Then>
void for_each_item(const CacheLayout& layout, DataType type, const RareAttentionArguments& arguments, Tile tile,
                   Then then) {
  const auto& rows = arguments.operands.rows;
  const bool is_fp16 = layout.is_coded() ? type == DataType::fp16 : layout.type == KvType::fp16;
  std::size_t item = 0;
  for (int first = 0, end = 1; first < static_cast<int>(rows.size()); first = end++) {
    if (rows[first].position < 0) continue;
    while (end < std::min(static_cast<int>(rows.size()), first + kBandRows) && continues(rows[end - 1], rows[end]))
      ++end;
    const auto visit = [&](const auto& head) {
      for (int row = first; row < end && !arguments.operands.appended.empty(); ++row) head.append(row);
      then(head, Band{first, end - first, rows[first]});
    };
    for (int index = 0; index < layout.kv_heads; ++index) {
      if (item++ % tile.count != tile.index) continue;
      is_fp16 ? visit(KvHead<Fp16>(layout, arguments, index)) : visit(KvHead<Bf16>(layout, arguments, index));
    }
  }
}

}  // namespace

void append_on_cpu(const CacheLayout& layout, DataType type, const RareAttentionArguments& arguments, Tile tile) {
  for_each_item(layout, type, arguments, tile, [](const auto& /*head*/, const Band& /*band*/) {});
}

void attend_on_cpu(const CacheLayout& layout, DataType type, const RareAttentionArguments& arguments, Tile tile) {
  for_each_item(layout, type, arguments, tile, [&](const auto& head, const Band& band) { head.attend(band, type); });
}

}  // namespace everkernel::detail
