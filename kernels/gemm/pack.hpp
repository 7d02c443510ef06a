// Packs rows as checkpoints store them. The public `pack` is the plainest case.
#pragma once

#include <everkernel/gemm.hpp>

#include "kernels/gemm/pack_arguments.hpp"

namespace everkernel::detail {

/// Some rows of numbers, or with `scales`, of codes of the matrix's own kind.
struct PackSource {
  Numbers<const void> values;  ///< The type of codes is not read.
  int rows = 0;                ///< A multiple of 8 for AWQ.
  Arrangement arrangement = Arrangement::rows;
  Span<const float> scales{};        ///< [rows][the matrix's groups]
  Span<const std::uint8_t> zeros{};  ///< The same, for INT4. For NVFP4, each group has its blocks' 8 scales here.
  /// For codes: packed column j is the source's column order[j]. Optional.
  Span<const std::int32_t> order{};
};

/// Throws InvalidArgument.
Task pack_rows(const PackedMatrix& matrix, const PackSource& source, int first_row);

}  // namespace everkernel::detail
