// The choices that a GEMM offers, for host and device code alike.
#pragma once

#include <everkernel/portable.hpp>

namespace everkernel {

/// How weights are stored. Activations and sums are never quantised.
enum class Quantization : std::uint8_t {
  none,
  int4,   ///< (code - zero) * scale, with a zero and a scale for each row and group of columns.
  fp8,    ///< e4m3 * scale, with a scale for each row and 128 columns.
  mxfp4,  ///< e2m1 * scale, with a power of two as the scale of each row and 32 columns.
  nvfp4,  ///< e2m1 * e4m3 * scale, with an e4m3 for each row and 16 columns, and a scale for each row and 128.
};

/// Whether bf16 weights are stored in 12 bits each, which changes none of them.
enum class Compression : std::uint8_t {
  automatic,  ///< As `always`, but for a model's layers if they are so small that this GPU would run them slower.
  off,
  always,  ///< Every matrix that shrinks.
};

/// What became of a matrix's compression.
enum class Storage : std::uint8_t {
  plain,  ///< None was tried.
  compressed,
  kept_plain,  ///< It would not gain. It shares its kernels with the compressed ones.
};

enum class Activation : std::uint8_t { none, silu, gelu_tanh };

}  // namespace everkernel
