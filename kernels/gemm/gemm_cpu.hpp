// The CPU version of the GEMM. A row's result does not depend on the other rows or on the number of tiles.
#pragma once

#include "kernels/gemm/arguments.hpp"

namespace everkernel::detail {

/// What the device code has as template parameters.
struct GemmTypes {
  DataType weights;
  DataType input;
  DataType output;
  PackedLayout layout;  // Without the rows.
};

void gemm_on_cpu(const GemmTypes& types, const GemmArguments<const void*>& arguments, Tile tile);

}  // namespace everkernel::detail
