// The CPU versions of the GEMM's tasks. A row's result does not depend on the other rows or on the number of tiles.
#pragma once

#include "kernels/gemm/arguments.hpp"

namespace everkernel::detail {

/// What the device code has as template parameters.
struct GemmTypes {
  DataType weights;
  DataType input;
  PackedLayout layout;  // Only its columns and quantisation count.
  /// As well as plain weights, so that a variant never depends on the data.
  bool reads_compressed = false;
  /// A medium or wide variant then has only the epilogue for `Ending::logits`, which halves its code.
  bool only_logits = false;
};

/// The arguments of any kind of GEMM.
struct CpuGemm {
  template <class Arguments>
  explicit CpuGemm(const Arguments& arguments)
      : weights(arguments.weights.template as<const std::uint8_t>()),
        compressed(arguments.compressed),
        input(arguments.input.data()),
        bias(arguments.bias.empty() ? nullptr : arguments.bias.data()),
        residual(arguments.residual.empty() ? nullptr : arguments.residual.data()),
        output(arguments.output.data()),
        shape(arguments.shape),
        rows(shape.live_rows(arguments.live_rows)) {
    if constexpr (requires { arguments.norm; }) {
      norm = arguments.norm.empty() ? nullptr : arguments.norm.data();
    } else {
      tiled_input = true;
      next_norm = arguments.next_norm.data();
      normed = arguments.normed.empty() ? nullptr : arguments.normed.data();
    }
  }

  const std::uint8_t* weights;
  bool compressed;
  const void* input;
  const float* bias;
  const float* residual;
  void* output;
  GemmShape shape;
  int rows;
  const float* norm = nullptr;
  bool tiled_input = false;
  const float* next_norm = nullptr;
  void* normed = nullptr;
};

void gemm_on_cpu(const GemmTypes& types, const CpuGemm& gemm, Tile tile);
void tile_rows_on_cpu(DataType input, DataType weights, const TilingArguments& arguments, Tile tile);

}  // namespace everkernel::detail
