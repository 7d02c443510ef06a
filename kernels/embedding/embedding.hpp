// Looks tokens up in a packed matrix, so that tied embeddings are stored once.
#pragma once

#include <everkernel/attention_row.hpp>
#include <everkernel/gemm.hpp>

#include "kernels/embedding/arguments.hpp"

namespace everkernel::detail {

/// Row i of `output`, [tokens.size()][table.columns], becomes `scale` times row tokens[i] of `table`, which must be
/// constant, and neither gated nor quantised. A token outside the table leaves its row alone. Throws InvalidArgument.
Task embedding(const PackedMatrix& table, Span<const std::int32_t> tokens, Span<float> output, float scale = 1);

/// The same, but it looks up each row's position, and adds to `output`.
Task add_positions(const PackedMatrix& table, Span<const AttentionRow> rows, Span<float> output);

/// Copies ids, with the fallback for each one outside the vocabulary.
Task known_tokens(const KnownTokensArguments& arguments);

/// A lane holds its share of so many columns in registers.
inline constexpr int kWidestLayerInput = 1024;

/// For views of exactly the sizes that the arguments name.
Task layer_input(const LayerInputArguments& arguments);

}  // namespace everkernel::detail
