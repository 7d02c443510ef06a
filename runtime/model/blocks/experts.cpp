// ExpertsBlock, written with the public headers alone.
#include <everkernel/experts_block.hpp>

#include <optional>

#include "runtime/model/blocks/mixture.hpp"
#include "runtime/model/blocks/sigmoid_gate.hpp"

namespace everkernel::family {
namespace {

class SharedNetwork {
 public:
  SharedNetwork(Declarations& declare, const SharedExpert& shared) {
    const int hidden = declare.shape().hidden;
    up_ = declare.matrix(shared.up, {{shared.ffn, shared.ffn}, hidden, true});
    down_ = declare.matrix(shared.down, {{hidden}, shared.ffn});
    if (shared.gate.modules.empty()) return;
    gate_ = declare.matrix(shared.gate, {.outputs = {1}, .inputs = hidden, .sensitive = true});
  }

  Value add_to(StepBuilder& step, Value hidden, const NormWeights& norm, Activation activation) const {
    const Value activated = step.linear(up_, hidden, {.norm = norm, .activation = activation, .type = step.type()});
    if (!gate_) return step.linear(down_, activated, {.residual = hidden});
    const Value logit = step.linear(*gate_, hidden, {.norm = norm});
    return add_gated(step, hidden, logit, step.linear(down_, activated));
  }

 private:
  Matrix up_;
  Matrix down_;
  std::optional<Matrix> gate_;
};

}  // namespace

Build ExpertsBlock::operator()(Declarations& declare) const {
  const Mixture mixture(declare, *this);
  std::optional<SharedNetwork> network;
  if (shared.ffn != 0) network.emplace(declare, shared);
  return [mixture, network, function = activation](StepBuilder& step, Value hidden) {
    const Mixture::Routed routed = mixture.choose(step, hidden);
    const Value residual = network ? network->add_to(step, hidden, mixture.norm(), function) : hidden;
    return mixture.apply(step, routed, hidden, residual);
  };
}

}  // namespace everkernel::family
