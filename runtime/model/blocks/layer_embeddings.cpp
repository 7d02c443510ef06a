#include "runtime/model/blocks/layer_embeddings.hpp"

#include <cmath>
#include <vector>

#include "kernels/embedding/embedding.hpp"

namespace everkernel::detail {
namespace {

constexpr const char* kLookedUpLayers = "layer_embeddings.looked_up";
constexpr const char* kProjectedLayers = "layer_embeddings.projected";

}  // namespace

family::Build LayerEmbeddingsBlock::operator()(family::Declarations& declare) const {
  const int all = declare.shape().layers * width;
  const family::Matrix rows = declare.table(table, vocabulary, all);
  const family::Matrix project = declare.matrix(projection, {{all}, declare.shape().hidden});
  const float scale = std::sqrt(static_cast<float>(width));
  return [=, fallback = fallback](family::StepBuilder& step, family::Value hidden) {
    step.keep(kLookedUpLayers, step.embed(rows, scale, fallback));
    step.keep(kProjectedLayers, step.linear(project, hidden));
    return hidden;
  };
}

family::Build LayerInputBlock::operator()(family::Declarations& declare) const {
  const int stream = declare.shape().hidden;
  const int layers = declare.shape().layers;
  const family::Matrix to_gate = declare.matrix(gate, {{width}, stream});
  const family::Vector gains = declare.norm(norm, width).gains;
  const family::Matrix to_hidden = declare.matrix(output, {{stream}, width});
  const NormedResidual finish(declare, end);

  return [=, layer = layer, function = activation](family::StepBuilder& step, family::Value hidden) {
    // A factor on a norm's input is the same as its inverse square on the epsilon.
    const auto tasks = [=, epsilon = step.norm_epsilon() * static_cast<float>(stream)](const family::Operands& on) {
      return std::vector{layer_input({.gate = on.inputs[0].handed<float>(),
                                      .projected = on.inputs[1].handed<float>(),
                                      .looked_up = on.inputs[2].as<float>(),
                                      .gains = on.vectors[0],
                                      .rows = on.sequences,
                                      .output = on.outputs[0].as<float>(),
                                      .layer = layer,
                                      .layers = layers,
                                      .epsilon = epsilon,
                                      .hands_off = on.outputs[0].polled})};
    };
    const family::Value gates = step.linear(to_gate, hidden, {.activation = function});
    const family::Value gated =
        step.add({.inputs = {{gates, true}, {step.kept(kProjectedLayers), true}, {step.kept(kLookedUpLayers)}},
                  .outputs = {{.width = gates.width, .can_hand_off = true}},
                  .vectors = {gains},
                  .tasks = tasks})[0];
    return finish(step, hidden, {step.linear(to_hidden, gated)});
  };
}

}  // namespace everkernel::detail
