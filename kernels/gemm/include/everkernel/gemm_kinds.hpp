// The choices that a GEMM offers, for host and device code alike.
#pragma once

#include <everkernel/portable.hpp>

namespace everkernel {

/// How weights are stored. Activations and sums are never quantised.
enum class Quantization : std::uint8_t {
  none,
  int4,  ///< (code - zero) * scale, with a zero and a scale for each row and group of columns.
  fp8,   ///< e4m3 * scale, with a scale for each row and 128 columns.
};

enum class Activation : std::uint8_t { none, silu, gelu_tanh };

}  // namespace everkernel
