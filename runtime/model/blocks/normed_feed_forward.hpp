// A gated feed-forward network of a size of its own, perhaps with experts beside it.
#pragma once

#include <everkernel/experts_block.hpp>

#include <optional>
#include <string>

#include "runtime/model/blocks/mixture.hpp"
#include "runtime/model/blocks/normed_residual.hpp"

namespace everkernel::detail {

/// The network's result and the experts' each go through a norm, and are then added.
struct ExpertsBeside {
  family::ExpertsBlock block{};
  family::RouterTensors router{};
  std::string network_norm{};
  std::string experts_norm{};
};

/// hidden = end(hidden, down(activation(up(norm(hidden)))))
struct NormedFeedForwardBlock {
  family::Norm norm{};
  family::Projection up{};
  int ffn = 0;
  Activation activation = Activation::gelu_tanh;
  family::Projection down{};
  BlockEnd end{};
  std::optional<ExpertsBeside> experts{};

  family::Build operator()(family::Declarations& declare) const;
};

}  // namespace everkernel::detail
