// A mixture of experts, as a block. docs/experts.md is the guide.
#pragma once

#include <everkernel/family.hpp>
#include <everkernel/router.hpp>

#include <string>
#include <vector>

namespace everkernel::family {

/// Where a checkpoint has one of the experts' matrices.
struct ExpertWeights {
  /// With `parts`, expert 3's modules are "<name>.3.<part>". Without, it is one tensor, [experts][outputs][inputs].
  std::string name{};
  std::vector<std::string> parts{};
  bool bias = false;         ///< Of each module, or else the tensor "<name>_bias", [experts][outputs].
  bool transposed = false;   ///< Inputs come before outputs.
  bool interleaved = false;  ///< In one tensor and its bias, outputs of the gate and of the up projection take turns.
};

/// A gated feed-forward network that every row goes through.
struct SharedExpert {
  int ffn = 0;  ///< 0 for none.
  Projection up{};
  Projection down{};
  Projection gate{};  ///< Optional. The sigmoid of its one output multiplies the result.
};

/// hidden += shared(x) + the sum over the chosen experts of gate * down(activation(up(x))), where x = norm(hidden)
struct ExpertsBlock {
  Norm norm{};  ///< An RMSNorm.
  int experts = 0;
  int choices = 0;  ///< Of each row.
  int ffn = 0;      ///< Of one expert: a multiple of 8.
  Projection logits{};
  Router router{};
  std::string selection_bias{};  ///< A tensor, as in `Routing`. Optional.
  ExpertWeights up{};            ///< The gate, then the up projection.
  Activation activation = Activation::silu;
  float swiglu_limit = 0;  ///< As in `GroupedGemm`. A shared expert has none.
  ExpertWeights down{};
  SharedExpert shared{};

  Build operator()(Declarations& declare) const;
};

}  // namespace everkernel::family
