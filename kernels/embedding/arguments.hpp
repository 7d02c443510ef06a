// The arguments of the embedding's tasks.
#pragma once

#include <everkernel/attention_row.hpp>
#include <everkernel/hand_off.hpp>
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

/// output = gate * (norm(projected) + looked_up) / sqrt(2), over one layer's part of those two.
struct LayerInputArguments {
  static constexpr float kHalfRoot = 0.70710678F;

  Handed<float> gate;       ///< [rows][width], as the output is.
  Handed<float> projected;  ///< [rows][layers][width], as the next is.
  In<float> looked_up;
  In<float> gains;  ///< [width], of an RMSNorm.
  In<AttentionRow> rows;
  Out<float> output;  ///< Unused rows become zero.
  int layer;
  int layers;
  float epsilon;
  bool hands_off;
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
