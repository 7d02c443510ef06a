// RMSNorm on its own, for when the normalised rows are the result. A GEMM normalises its input by itself.
#pragma once

#include <everkernel/task.hpp>

namespace everkernel::detail {

struct RmsNorm {
  int rows = 1;
  Span<const float> input;  ///< [rows][gains.size()]
  Span<const float> gains;
  Span<float> output;  ///< Shaped like `input`, and may be the same memory.
  float epsilon = 1e-5F;
  /// One word, read on the device: only that many of the rows are written.
  Span<const std::int32_t> live_rows{};
};

/// Throws InvalidArgument.
Task rms_norm(const RmsNorm& description);

}  // namespace everkernel::detail
