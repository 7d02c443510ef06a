// It is written with the public headers alone.
#include "runtime/model/blocks/mixture.hpp"

#include <everkernel/error.hpp>

#include <cstdint>

namespace everkernel::family {
namespace {

DeclaredExperts declare_experts(Declarations& declare, const ExpertWeights& weights, int experts,
                                const MatrixShape& shape) {
  const int outputs = shape.outputs.front() * static_cast<int>(shape.outputs.size());
  if (weights.parts.empty()) {
    const StoredVector bias{
        .tensor = weights.name + "_bias", .shape = {experts, outputs}, .interleaved = weights.interleaved};
    return {declare.stack(weights.name, experts, shape, weights.transposed, weights.interleaved),
            weights.bias ? declare.vector(std::vector{bias}) : Vector{}};
  }
  if (weights.interleaved) throw InvalidArgument("ExpertWeights with parts cannot be interleaved.");
  std::vector<Projection> members(experts, {.transposed = weights.transposed});
  std::vector<StoredVector> biases;
  for (int expert = 0; expert < experts; ++expert) {
    for (const std::string& part : weights.parts) {
      const std::string& module =
          members[expert].modules.emplace_back(weights.name + '.' + std::to_string(expert) + '.' + part);
      if (weights.bias) biases.push_back({module + ".bias", {outputs / static_cast<int>(weights.parts.size())}});
    }
  }
  return {declare.stack(members, shape), weights.bias ? declare.vector(biases) : Vector{}};
}

int checked_experts(const ExpertsBlock& block) {
  if (block.experts < 1 || block.experts > kMostExperts) {
    throw InvalidArgument("ExpertsBlock::experts must be from 1 to " + std::to_string(kMostExperts) + '.');
  }
  if (block.choices < 1 || block.choices > block.experts || block.choices > kMostChoices) {
    throw InvalidArgument("ExpertsBlock::choices must be from 1 to " + std::to_string(kMostChoices) +
                          ", and no more than there are experts.");
  }
  if (block.ffn < 8 || block.ffn > kLargestShape.ffn) throw InvalidArgument("ExpertsBlock::ffn is out of range.");
  if (block.norm.kind == NormKind::layer) throw InvalidArgument("ExpertsBlock::norm must be an RMSNorm.");
  if (block.swiglu_limit != 0 && !(block.swiglu_limit > 0 && block.activation == Activation::silu)) {
    throw InvalidArgument("ExpertsBlock::swiglu_limit must be 0, or above 0 with SiLU.");
  }
  return block.experts;
}

Vector declare_for_experts(Declarations& declare, const std::string& tensor, int experts) {
  return tensor.empty() ? Vector{} : declare.vector(tensor, {experts});
}

bool may_poll(const StepBuilder& step) { return step.rows() <= kMostHandedRows; }

/// The floats that a row takes in a product's temporary memory, for its sorted input.
int gathered_width(const StepBuilder& step, int choices, int columns) {
  return may_poll(step) ? 0 : static_cast<int>(gathered_row_bytes(choices, columns) / sizeof(float));
}

Grouping placed(Grouping grouping, const Operand& memory, const Operands& on) {
  grouping.memory = memory.data;
  grouping.live_rows = on.live_rows;
  return grouping;
}

}  // namespace

Mixture::Mixture(Declarations& declare, const ExpertsBlock& block, const RouterTensors& tensors)
    : hidden_(declare.shape().hidden),
      experts_(checked_experts(block)),
      choices_(block.choices),
      ffn_(block.ffn),
      router_(block.router),
      activation_(block.activation),
      swiglu_limit_(block.swiglu_limit),
      norm_(declare.norm(block.norm, hidden_)),
      router_norm_(tensors.gains ? NormWeights{declare.vector(std::vector{*tensors.gains})} : norm_),
      logits_(declare.matrix(block.logits, {.outputs = {experts_}, .inputs = hidden_, .sensitive = true})),
      selection_bias_(declare_for_experts(declare, block.selection_bias, experts_)),
      expert_scales_(declare_for_experts(declare, tensors.expert_scales, experts_)),
      up_(declare_experts(declare, block.up, experts_, {{ffn_, ffn_}, hidden_, true})),
      down_(declare_experts(declare, block.down, experts_, {{hidden_}, ffn_})),
      tally_(declare.tally({up_.matrices.front(), down_.matrices.front()}, choices_, {up_.bias, down_.bias})) {}

Mixture::Routed Mixture::choose(StepBuilder& step, Value hidden) const {
  const Value logits = step.linear(logits_, hidden, {.norm = router_norm_});
  const auto tasks = [sizes = grouping(step), router = router_](const Operands& on) {
    return route({.grouping = placed(sizes, on.outputs[0], on),
                  .router = router,
                  .logits = on.inputs[0].handed<float>(),
                  .chosen = on.outputs[2].as<std::int32_t>(),
                  .gates = on.outputs[1].as<float>(),
                  .selection_bias = on.vectors[0],
                  .expert_scales = on.vectors[1],
                  .sequences = on.sequences,
                  .tally = on.tallies[0]});
  };
  const auto words = static_cast<int>(grouping_row_bytes(choices_) / sizeof(float));
  const std::vector<Value> outputs = step.add({.inputs = {{logits, may_poll(step)}},
                                               .outputs = {{words}, {choices_}, {choices_}},
                                               .vectors = {selection_bias_, expert_scales_},
                                               .tallies = {tally_},
                                               .tasks = tasks});
  return {outputs[0], outputs[1]};
}

// Its one reader awaits only the choices that were made, so unused rows need not be handed off.
Value Mixture::widen(StepBuilder& step, const Routed& routed, Value hidden) const {
  const auto tasks = [sizes = grouping(step), type = step.type(), epsilon = step.norm_epsilon(),
                      activation = activation_, limit = swiglu_limit_](const Operands& on) {
    return grouped_gemm({.weights = on.matrices,
                         .grouping = placed(sizes, on.inputs[0], on),
                         .input = on.inputs[1].as<float>(),
                         .output = {on.outputs[0].data, type},
                         .norm = on.vectors[0],
                         .norm_epsilon = epsilon,
                         .bias = on.vectors[1],
                         .activation = activation,
                         .swiglu_limit = limit,
                         .temporary = on.outputs[1].data,
                         .polls_input = on.inputs[1].polled,
                         .hands_off = on.outputs[0].polled});
  };
  return step.add({.inputs = {{routed.groups}, {hidden, may_poll(step)}},
                   .outputs = {{choices_ * ffn_, step.type(), may_poll(step)},
                               {hidden_ / 2 + gathered_width(step, choices_, hidden_)}},
                   .vectors = {norm_.gains, up_.bias},
                   .matrices = up_.matrices,
                   .tasks = tasks})[0];
}

Value Mixture::apply(StepBuilder& step, const Routed& routed, Value hidden, std::optional<Value> residual) const {
  const auto tasks = [sizes = grouping(step), type = step.type()](const Operands& on) {
    return grouped_gemm({.weights = on.matrices,
                         .grouping = placed(sizes, on.inputs[0], on),
                         .input = {on.inputs[2].data, type},
                         .input_per_choice = true,
                         .output = on.outputs[0].as<float>(),
                         .bias = on.vectors[0],
                         .gates = on.inputs[1].as<float>(),
                         .residual = on.inputs.size() > 3 ? on.inputs[3].handed<float>() : Handed<float>(),
                         .temporary = on.outputs.size() > 1 ? on.outputs[1].data : Span<void>(),
                         .polls_input = on.inputs[2].polled,
                         .hands_off = on.outputs[0].polled});
  };
  const bool polls = may_poll(step);
  std::vector<Input> inputs{{routed.groups}, {routed.gates}, {widen(step, routed, hidden), polls}};
  if (residual) inputs.push_back({*residual, polls});
  std::vector<Output> outputs{{.width = hidden_, .can_hand_off = polls}};
  if (!polls) outputs.push_back({choices_ * hidden_ + gathered_width(step, choices_, ffn_)});
  return step.add(
      {.inputs = inputs, .outputs = outputs, .vectors = {down_.bias}, .matrices = down_.matrices, .tasks = tasks})[0];
}

}  // namespace everkernel::family
