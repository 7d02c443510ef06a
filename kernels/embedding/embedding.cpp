#include "kernels/embedding/embedding.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <limits>
#include <numeric>

#include "kernels/built_in.hpp"
#include "kernels/gemm/layout.hpp"

namespace everkernel::detail {
namespace {

template <class Weight, bool kAdd>
void embed_on_cpu(const EmbeddingArguments& arguments, Tile tile) {
  const PackedLayout& layout = arguments.layout;
  const int id = arguments.id(tile);
  if (id < 0 || id >= layout.rows) return;
  const void* table = arguments.table.data();
  float* output = &arguments.output[std::size_t{tile.index} * layout.columns];
  for (int column = 0; column < layout.columns; ++column) {
    const float weight = arguments.compressed ? static_cast<float>(compressed_weight_at(layout, table, id, column))
                                              : weight_at<Weight>(layout, table, id, column);
    const float value = arguments.scale * weight;
    output[column] = kAdd ? output[column] + value : value;
  }
}

template <bool kAdd>
Task look_up(const PackedMatrix& table, Span<const std::int32_t> ids, int id_stride, Span<float> output, float scale) {
  const PackedLayout layout = layout_of(table);
  if (table.gated || table.quantization != Quantization::none) {
    throw InvalidArgument("A table of embeddings must be neither gated nor quantised.");
  }
  const std::size_t rows = ids.size() / id_stride;
  require_range("The number of tokens to embed", static_cast<std::int64_t>(rows), 0,
                std::numeric_limits<int>::max() / table.columns);
  const auto type = built_in<EmbeddingArguments>(
      "kernels/embedding/embedding.cuh",
      {.name = "Embedding",
       .scope = Scope::streaming,
       .parameters = {parameter(table.type), parameter(kAdd), parameter(table.storage != Storage::plain)},
       .tiles = [](const EmbeddingArguments& arguments, int) { return arguments.ids.size() / arguments.id_stride; },
       .cpu = table.type == DataType::bf16 ? embed_on_cpu<Bf16, kAdd> : embed_on_cpu<Fp16, kAdd>});
  return type({.table = table.data,
               .ids = ids,
               .output = exactly("The output of the embedding", output, rows * table.columns, 4),
               .layout = layout,
               .id_stride = id_stride,
               .scale = scale,
               .compressed = table.storage == Storage::compressed});
}

void layer_input_on_cpu(const LayerInputArguments& on, Tile tile) {
  const std::size_t width = on.gains.size();
  const auto [begin, end] = tile.share(on.rows.size());
  for (std::size_t row = begin; row < end; ++row) {
    if (on.rows[row].position < 0) {
      std::fill_n(&on.output[row * width], width, 0.0F);
      continue;
    }
    const std::size_t first = (row * on.layers + on.layer) * width;
    const float* values = &on.projected[first];
    const double mean_square = std::inner_product(values, values + width, values, 0.0) / static_cast<double>(width);
    const auto factor = static_cast<float>(1 / std::sqrt(mean_square + on.epsilon));
    for (std::size_t i = 0; i < width; ++i) {
      const float sum = values[i] * factor * on.gains[i] + on.looked_up[first + i];
      on.output[row * width + i] = sum * LayerInputArguments::kHalfRoot * on.gate[row * width + i];
    }
  }
}

}  // namespace

Task embedding(const PackedMatrix& table, Span<const std::int32_t> tokens, Span<float> output, float scale) {
  return look_up<false>(table, tokens, 1, output, scale);
}

Task add_positions(const PackedMatrix& table, Span<const AttentionRow> rows, Span<float> output) {
  static_assert(offsetof(AttentionRow, position) == 0);
  return look_up<true>(table, rows.as<const std::int32_t>(), sizeof(AttentionRow) / sizeof(std::int32_t), output, 1);
}

Task known_tokens(const KnownTokensArguments& arguments) {
  const auto tiles = [](const KnownTokensArguments& given, int) {
    return ceil_div(static_cast<int>(given.tokens.size()), kStreamingThreads);
  };
  const auto cpu = [](const KnownTokensArguments& given, Tile tile) {
    const auto [begin, end] = tile.share(given.tokens.size());
    for (std::size_t index = begin; index < end; ++index) given.write(index);
  };
  return built_in<KnownTokensArguments>(
      "kernels/embedding/known_tokens.cuh",
      {.name = "KnownTokens", .scope = Scope::streaming, .tiles = tiles, .cpu = cpu})(arguments);
}

Task layer_input(const LayerInputArguments& arguments) {
  const auto tiles = [](const LayerInputArguments& given, int sms) {
    return std::min(sms, ceil_div(static_cast<int>(given.rows.size()), kStreamingThreads / 32));
  };
  return built_in<LayerInputArguments>("kernels/embedding/layer_input.cuh",
                                       {.name = "LayerInput",
                                        .scope = Scope::streaming,
                                        .parameters = {parameter(static_cast<int>(arguments.gains.size()))},
                                        .tiles = tiles,
                                        .cpu = layer_input_on_cpu})(arguments);
}

}  // namespace everkernel::detail
