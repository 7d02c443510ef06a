// The work on whole rows that a GEMM cannot do by itself: norms on their own, and picking rows or columns.
#pragma once

#include <everkernel/gemm.hpp>

namespace everkernel::detail {

/// output[r][j] = norm(input[picked_rows[r]])[order[j]], where each optional part that is empty is left out.
struct Norm {
  int rows = 1;  ///< Of the output.
  int columns = 0;
  Numbers<const void> input;
  /// [rows][columns]. It may be the same memory as an input of its type, unless rows or columns are picked.
  Numbers<void> output;
  Span<const float> gains{};  ///< [columns]: makes it an RMSNorm.
  Span<const float> bias{};   ///< [columns]: makes that a LayerNorm.
  float epsilon = 1e-5F;
  bool add = false;  ///< Adds to the output instead of replacing it. Not with `order`.
  /// [rows], read on the device. An index outside the input is taken for the nearest one inside.
  Span<const std::int32_t> picked_rows{};
  Span<const std::int32_t> order{};  ///< [columns], each below `columns`.
  /// One word, read on the device: only that many of the rows are written.
  Span<const std::int32_t> live_rows{};
};

/// Throws InvalidArgument.
Task norm(const Norm& description);

}  // namespace everkernel::detail
