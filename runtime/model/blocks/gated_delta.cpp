#include "runtime/model/blocks/gated_delta.hpp"

#include <optional>

#include "kernels/delta/delta.hpp"

namespace everkernel::detail {

family::Build GatedDeltaBlock::operator()(family::Declarations& declare) const {
  using namespace family;
  check_delta_shape(shape);
  const int hidden_width = declare.shape().hidden;
  const int heads = shape.value_heads;
  const int values = heads * shape.value_dim;
  const int convolved = shape.columns() - values;

  const NormWeights input_norm = declare.norm(norm, hidden_width);
  Projection input{{module + "in_proj_qkv", module + "in_proj_z"}};
  const Projection rates{{module + "in_proj_b", module + "in_proj_a"}};
  MatrixShape input_shape{{convolved, values}, hidden_width};
  if (!rates_apart) {
    input.modules.insert(input.modules.end(), rates.modules.begin(), rates.modules.end());
    input_shape.outputs.insert(input_shape.outputs.end(), {heads, heads});
  }
  const Matrix to_input = declare.matrix(input, input_shape);
  const auto to_rates =
      rates_apart ? std::optional(declare.matrix(rates, {{heads, heads}, hidden_width})) : std::nullopt;
  const Vector convolution = declare.vector(module + "conv1d.weight", {convolved, 1, shape.taps});
  const Vector constants = declare.vector(
      {{module + "A_log", {heads}}, {module + "dt_bias", {heads}}, {module + "norm.weight", {shape.value_dim}}});
  const Matrix to_hidden = declare.matrix({{module + "out_proj"}}, {{hidden_width}, values});
  const State state = declare.state(sizeof(float) * heads * shape.head_floats());

  return [=, shape = shape](StepBuilder& step, Value hidden) {
    std::vector<Input> inputs{{step.linear(to_input, hidden, {.norm = input_norm}), true}};
    if (to_rates) inputs.push_back({step.linear(*to_rates, hidden, {.norm = input_norm}), true});
    const auto tasks = [=, type = step.type(), epsilon = step.norm_epsilon()](const Operands& on) {
      return std::vector{gated_delta_rule(shape, type,
                                          {.input = on.inputs.front().handed<float>(),
                                           .rates = on.inputs.back().handed<float>(),
                                           .convolution = on.vectors[0],
                                           .constants = on.vectors[1],
                                           .rows = on.sequences,
                                           .state_rows = on.state_rows,
                                           .states = on.states[0].as<float>(),
                                           .output = on.outputs[0].data,
                                           .input_pitch = inputs.front().value.width,
                                           .rates_pitch = inputs.back().value.width,
                                           .norm_epsilon = epsilon,
                                           .hands_off = on.outputs[0].polled})};
    };
    const Value mixed = step.add({.inputs = inputs,
                                  .outputs = {{.width = values, .type = step.type(), .can_hand_off = true}},
                                  .vectors = {convolution, constants},
                                  .states = {state},
                                  .tasks = tasks})[0];
    return step.linear(to_hidden, mixed, {.residual = hidden});
  };
}

}  // namespace everkernel::detail
