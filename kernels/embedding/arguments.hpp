// The arguments of the embedding's tasks.
#pragma once

#include <everkernel/tile.hpp>

#include <kernels/gemm/packed_layout.hpp>

namespace everkernel::detail {

/// A tile is one token.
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

struct KnownTokensArguments {
  In<std::int32_t> tokens;
  Out<std::int32_t> known;
  int vocabulary;
  int fallback;

  EVERKERNEL_PORTABLE void write(unsigned index) const {
    const int token = tokens[index];
    known[index] = token >= 0 && token < vocabulary ? token : fallback;
  }
};

}  // namespace everkernel::detail
