// How Gemma 4's blocks end: scale * (hidden + norm(result)), in one task that polls and hands off.
#pragma once

#include <everkernel/step_builder.hpp>

#include <string>
#include <vector>

#include "kernels/norm/add_normed.hpp"

namespace everkernel::detail {

struct BlockEnd {
  std::string norm{};   ///< The module of an RMSNorm.
  std::string scale{};  ///< A tensor of one number. Optional.
};

class NormedResidual {
 public:
  /// With two `inner_norms`, it takes two results, and adds them up after those.
  NormedResidual(family::Declarations& declare, const BlockEnd& end, const std::vector<std::string>& inner_norms = {})
      : gains_(declare.norm({end.norm}, declare.shape().hidden).gains),
        scale_(end.scale.empty() ? family::Vector{} : declare.vector(end.scale, {1})) {
    std::vector<family::StoredVector> inner;
    inner.reserve(inner_norms.size());
    for (const std::string& module : inner_norms) inner.push_back({module + ".weight", {declare.shape().hidden}});
    if (!inner.empty()) inner_gains_ = declare.vector(inner);
  }

  family::Value operator()(family::StepBuilder& step, family::Value hidden,
                           const std::vector<family::Value>& results) const {
    const auto tasks = [width = hidden.width, epsilon = step.norm_epsilon()](const family::Operands& on) {
      return std::vector{add_normed({.residual = on.inputs[0].handed<float>(),
                                     .first = on.inputs[1].handed<float>(),
                                     .second = on.inputs.size() > 2 ? on.inputs[2].handed<float>() : Handed<float>(),
                                     .gains = on.vectors[0],
                                     .inner_gains = on.vectors[1],
                                     .scale = on.vectors[2],
                                     .rows = on.sequences,
                                     .output = on.outputs[0].as<float>(),
                                     .width = width,
                                     .epsilon = epsilon,
                                     .hands_off = on.outputs[0].polled})};
    };
    std::vector<family::Input> inputs{{hidden, true}};
    for (const family::Value result : results) inputs.push_back({result, true});
    return step.add({.inputs = inputs,
                     .outputs = {{.width = hidden.width, .can_hand_off = true}},
                     .vectors = {gains_, inner_gains_, scale_},
                     .tasks = tasks})[0];
  }

 private:
  family::Vector gains_;
  family::Vector scale_;
  family::Vector inner_gains_;
};

}  // namespace everkernel::detail
