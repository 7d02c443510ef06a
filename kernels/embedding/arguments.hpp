// The embedding task's arguments. A tile is one token.
#pragma once

#include <everkernel/tile.hpp>

#include <kernels/gemm/packed_layout.hpp>

namespace everkernel::detail {

struct EmbeddingArguments {
  In<void> table;
  In<std::int32_t> tokens;
  InOut<float> output;
  PackedLayout layout;
};

}  // namespace everkernel::detail
