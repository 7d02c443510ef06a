// The embedding task's arguments. A tile is one token.
#pragma once

#include <everkernel/tile.hpp>

#include <kernels/gemm/packed_layout.hpp>

namespace everkernel::detail {

struct EmbeddingArguments {
  In<void> table;
  In<std::int32_t> ids;
  InOut<float> output;
  PackedLayout layout;
  int id_stride;  ///< In words.
  float scale;
  bool compressed;

  EVERKERNEL_PORTABLE int id(Tile tile) const { return ids[tile.index * id_stride]; }
};

}  // namespace everkernel::detail
