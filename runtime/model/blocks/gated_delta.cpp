#include "runtime/model/blocks/gated_delta.hpp"

#include "kernels/delta/delta.hpp"

namespace everkernel::detail {

family::Build GatedDeltaBlock::operator()(family::Declarations& declare) const {
  check_delta_shape(shape);
  const int hidden_width = declare.shape().hidden;
  const int heads = shape.value_heads;
  const int values = heads * shape.value_dim;
  const int convolved = shape.columns() - values;

  const family::NormWeights input_norm = declare.norm(norm, hidden_width);
  const family::Matrix to_input =
      declare.matrix({{module + "in_proj_qkv", module + "in_proj_z"}}, {{convolved, values}, hidden_width});
  // An error in a rate builds up along the sequence, so published quantisations leave these plain too.
  const family::Matrix to_rates =
      declare.matrix({{module + "in_proj_b", module + "in_proj_a"}},
                     {.outputs = {heads, heads}, .inputs = hidden_width, .sensitive = true});
  const family::Vector convolution = declare.vector(module + "conv1d.weight", {convolved, 1, shape.taps});
  const family::Vector constants = declare.vector(
      {{module + "A_log", {heads}}, {module + "dt_bias", {heads}}, {module + "norm.weight", {shape.value_dim}}});
  const family::Matrix to_hidden = declare.matrix({{module + "out_proj"}}, {{hidden_width}, values});
  const family::State state = declare.state(sizeof(float) * heads * shape.head_floats());

  return [=, shape = shape](family::StepBuilder& step, family::Value hidden) {
    const family::Value input = step.linear(to_input, hidden, {.norm = input_norm});
    const family::Value rates = step.linear(to_rates, hidden, {.norm = input_norm});
    const auto tasks = [=, type = step.type(), epsilon = step.norm_epsilon()](const family::Operands& on) {
      return std::vector{gated_delta_rule(shape, type,
                                          {.input = on.inputs[0].handed<float>(),
                                           .rates = on.inputs[1].handed<float>(),
                                           .convolution = on.vectors[0],
                                           .constants = on.vectors[1],
                                           .rows = on.sequences,
                                           .state_rows = on.state_rows,
                                           .states = on.states[0].as<float>(),
                                           .output = on.outputs[0].data,
                                           .norm_epsilon = epsilon,
                                           .hands_off = on.outputs[0].polled})};
    };
    const family::Value mixed =
        step.add({.inputs = {{.value = input, .can_poll = true}, {.value = rates, .can_poll = true}},
                  .outputs = {{.width = values, .type = step.type(), .can_hand_off = true}},
                  .vectors = {convolution, constants},
                  .states = {state},
                  .tasks = tasks})[0];
    return step.linear(to_hidden, mixed, {.residual = hidden});
  };
}

}  // namespace everkernel::detail
