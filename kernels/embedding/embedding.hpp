// Looks tokens up in a packed matrix, so that tied embeddings are stored once.
#pragma once

#include <everkernel/gemm.hpp>

namespace everkernel::detail {

/// Row i of `output`, [tokens.size()][table.columns], becomes row tokens[i] of `table`, which must be constant.
/// A token outside the table leaves its row alone. Throws InvalidArgument.
Task embedding(const PackedMatrix& table, Span<const std::int32_t> tokens, Span<float> output);

}  // namespace everkernel::detail
