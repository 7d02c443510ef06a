// Embeddings for each layer. One block makes those of all layers from the tokens, and one in each layer adds its part
// to the residual stream.
#pragma once

#include <everkernel/family.hpp>

#include <string>

#include "runtime/model/blocks/normed_residual.hpp"

namespace everkernel::detail {

/// It comes first, and leaves the residual stream as it is.
struct LayerEmbeddingsBlock {
  std::string table{};
  int vocabulary = 0;
  int fallback = 0;  ///< The token whose row is taken where the input is no token.
  int width = 0;     ///< Of one layer.
  family::Projection projection{};

  family::Build operator()(family::Declarations& declare) const;
};

/// hidden = end(hidden, output(activation(gate(hidden)) * the layer's embedding)), where that is
/// (norm(projection(input embedding) / sqrt(hidden size)) + sqrt(width) * table[token]) / sqrt(2)
struct LayerInputBlock {
  int layer = 0;
  int width = 0;
  family::Norm norm{};
  family::Projection gate{};
  Activation activation = Activation::gelu_tanh;
  family::Projection output{};
  BlockEnd end{};

  family::Build operator()(family::Declarations& declare) const;
};

}  // namespace everkernel::detail
