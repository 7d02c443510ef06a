// A router and its experts: the part that all blocks with experts share.
#pragma once

#include <everkernel/experts.hpp>
#include <everkernel/experts_block.hpp>

#include <optional>
#include <string>
#include <vector>

namespace everkernel::family {

/// What a router may have beyond the fields of ExpertsBlock.
struct RouterTensors {
  std::optional<StoredVector> gains{};  ///< Of an RMSNorm that it has in the place of the experts'.
  std::string expert_scales{};          ///< As in `Routing`.
};

struct DeclaredExperts {
  std::vector<Matrix> matrices;
  Vector bias;
};

class Mixture {
 public:
  struct Routed {
    Value groups;
    Value gates;
  };

  /// It leaves the block's shared expert to the caller. Throws InvalidArgument.
  Mixture(Declarations& declare, const ExpertsBlock& block, const RouterTensors& tensors = {});

  [[nodiscard]] const NormWeights& norm() const { return norm_; }

  /// The weights of what a block builds between these two can load while the experts are not yet known.
  Routed choose(StepBuilder& step, Value hidden) const;
  /// The residual plus each chosen expert's result times its gate.
  Value apply(StepBuilder& step, const Routed& routed, Value hidden, std::optional<Value> residual = {}) const;

 private:
  /// It lacks only its memory.
  [[nodiscard]] Grouping grouping(const StepBuilder& step) const { return {step.rows(), choices_, experts_}; }

  Value widen(StepBuilder& step, const Routed& routed, Value hidden) const;

  int hidden_;
  int experts_;
  int choices_;
  int ffn_;
  Router router_;
  Activation activation_;
  float swiglu_limit_;
  NormWeights norm_;
  NormWeights router_norm_;
  Matrix logits_;
  Vector selection_bias_;
  Vector expert_scales_;
  DeclaredExperts up_;
  DeclaredExperts down_;
  Tally tally_;
};

}  // namespace everkernel::family
