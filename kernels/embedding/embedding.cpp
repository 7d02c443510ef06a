#include "kernels/embedding/embedding.hpp"

#include <limits>

#include "kernels/built_in.hpp"
#include "kernels/embedding/arguments.hpp"
#include "kernels/gemm/layout.hpp"

namespace everkernel::detail {
namespace {

template <class Weight>
void embed_on_cpu(const EmbeddingArguments& arguments, Tile tile) {
  const PackedLayout& layout = arguments.layout;
  const int token = arguments.tokens[tile.index];
  if (token < 0 || token >= layout.rows) return;
  float* output = &arguments.output[std::size_t{tile.index} * layout.columns];
  for (int column = 0; column < layout.columns; ++column) {
    output[column] = static_cast<float>(arguments.table.as<const Weight>()[layout.index(token, column)]);
  }
}

}  // namespace

Task embedding(const PackedMatrix& table, Span<const std::int32_t> tokens, Span<float> output) {
  const PackedLayout layout = layout_of(table);
  require_range("The number of tokens to embed", static_cast<std::int64_t>(tokens.size()), 0,
                std::numeric_limits<int>::max() / table.columns);
  const auto type = built_in<EmbeddingArguments>(
      "kernels/embedding/embedding.cuh",
      {.name = "Embedding",
       .scope = Scope::streaming,
       .parameters = {parameter(table.type)},
       .tiles = [](const EmbeddingArguments& arguments, int) { return arguments.tokens.size(); },
       .cpu = table.type == DataType::bf16 ? embed_on_cpu<Bf16> : embed_on_cpu<Fp16>});
  return type({.table = table.data,
               .tokens = tokens,
               .output = exactly("The output of the embedding", output, tokens.size() * table.columns, 4),
               .layout = layout});
}

}  // namespace everkernel::detail
