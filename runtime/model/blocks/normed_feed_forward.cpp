#include "runtime/model/blocks/normed_feed_forward.hpp"

namespace everkernel::detail {

family::Build NormedFeedForwardBlock::operator()(family::Declarations& declare) const {
  using family::Value;
  const int width = declare.shape().hidden;
  const family::NormWeights input_norm = declare.norm(norm, width);
  const family::Matrix widen = declare.matrix(up, {{ffn, ffn}, width, true});
  const family::Matrix narrow = declare.matrix(down, {{width}, ffn});
  const auto network = [=, function = activation](family::StepBuilder& step, Value hidden) {
    return step.linear(narrow,
                       step.linear(widen, hidden, {.norm = input_norm, .activation = function, .type = step.type()}));
  };
  if (!experts) {
    const NormedResidual finish(declare, end);
    return [=](family::StepBuilder& step, Value hidden) { return finish(step, hidden, {network(step, hidden)}); };
  }

  const family::Mixture mixture(declare, experts->block, experts->router);
  const NormedResidual finish(declare, end, {experts->network_norm, experts->experts_norm});
  return [=](family::StepBuilder& step, Value hidden) {
    const family::Mixture::Routed routed = mixture.choose(step, hidden);
    const Value dense = network(step, hidden);
    return finish(step, hidden, {dense, mixture.apply(step, routed, hidden)});
  };
}

}  // namespace everkernel::detail
