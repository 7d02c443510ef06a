// ExpertsBlock, written with the public headers alone.
#include <everkernel/error.hpp>
#include <everkernel/experts.hpp>
#include <everkernel/experts_block.hpp>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "runtime/model/blocks/sigmoid_gate.hpp"

namespace everkernel::family {
namespace {

struct DeclaredExperts {
  std::vector<Matrix> matrices;
  Vector bias;
};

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

void check_experts_block(const ExpertsBlock& block) {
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
}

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

class Mixture {
 public:
  Mixture(Declarations& declare, const ExpertsBlock& block)
      : hidden_(declare.shape().hidden),
        experts_(block.experts),
        choices_(block.choices),
        ffn_(block.ffn),
        router_(block.router),
        activation_(block.activation),
        swiglu_limit_(block.swiglu_limit),
        norm_(declare.norm(block.norm, hidden_)),
        logits_(declare.matrix(block.logits, {.outputs = {experts_}, .inputs = hidden_, .sensitive = true})),
        selection_bias_(block.selection_bias.empty() ? Vector{} : declare.vector(block.selection_bias, {experts_})),
        up_(declare_experts(declare, block.up, experts_, {{ffn_, ffn_}, hidden_, true})),
        down_(declare_experts(declare, block.down, experts_, {{hidden_}, ffn_})),
        tally_(declare.tally({up_.matrices.front(), down_.matrices.front()}, choices_, {up_.bias, down_.bias})) {
    if (block.shared.ffn != 0) shared_.emplace(declare, block.shared);
  }

  Value operator()(StepBuilder& step, Value hidden) const {
    const Routed routed = choose(step, step.linear(logits_, hidden, {.norm = norm_}));
    // The shared expert's weights can load while the others are not yet known.
    const Value residual = shared_ ? shared_->add_to(step, hidden, norm_, activation_) : hidden;
    return mix(step, routed, widen(step, routed, hidden), residual);
  }

 private:
  struct Routed {
    Value groups;
    Value gates;
  };

  static bool may_poll(const StepBuilder& step) { return step.rows() <= kMostHandedRows; }

  /// It lacks only its memory.
  [[nodiscard]] Grouping grouping(const StepBuilder& step) const { return {step.rows(), choices_, experts_}; }

  static Grouping placed(Grouping grouping, const Operand& memory, const Operands& on) {
    grouping.memory = memory.data;
    grouping.live_rows = on.live_rows;
    return grouping;
  }

  Routed choose(StepBuilder& step, Value logits) const {
    const auto tasks = [sizes = grouping(step), router = router_](const Operands& on) {
      return route({.grouping = placed(sizes, on.outputs[0], on),
                    .router = router,
                    .logits = on.inputs[0].handed<float>(),
                    .chosen = on.outputs[2].as<std::int32_t>(),
                    .gates = on.outputs[1].as<float>(),
                    .selection_bias = on.vectors[0],
                    .sequences = on.sequences,
                    .tally = on.tallies[0]});
    };
    const auto words = static_cast<int>(grouping_row_bytes(choices_) / sizeof(float));
    const std::vector<Value> outputs = step.add({.inputs = {{logits, may_poll(step)}},
                                                 .outputs = {{words}, {choices_}, {choices_}},
                                                 .vectors = {selection_bias_},
                                                 .tallies = {tally_},
                                                 .tasks = tasks});
    return {outputs[0], outputs[1]};
  }

  /// Its one reader awaits only the choices that were made, so unused rows need not be handed off.
  Value widen(StepBuilder& step, const Routed& routed, Value hidden) const {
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
                     .outputs = {{choices_ * ffn_, step.type(), may_poll(step)}, {hidden_, step.type()}},
                     .vectors = {norm_.gains, up_.bias},
                     .matrices = up_.matrices,
                     .tasks = tasks})[0];
  }

  Value mix(StepBuilder& step, const Routed& routed, Value activated, Value residual) const {
    const auto tasks = [sizes = grouping(step), type = step.type()](const Operands& on) {
      return grouped_gemm({.weights = on.matrices,
                           .grouping = placed(sizes, on.inputs[0], on),
                           .input = {on.inputs[2].data, type},
                           .input_per_choice = true,
                           .output = on.outputs[0].as<float>(),
                           .bias = on.vectors[0],
                           .gates = on.inputs[1].as<float>(),
                           .residual = on.inputs[3].handed<float>(),
                           .temporary = on.outputs.size() > 1 ? on.outputs[1].data : Span<void>(),
                           .polls_input = on.inputs[2].polled,
                           .hands_off = on.outputs[0].polled});
    };
    const bool polls = may_poll(step);
    std::vector<Output> outputs{{.width = hidden_, .can_hand_off = polls}};
    if (!polls) outputs.push_back({choices_ * hidden_});
    return step.add({.inputs = {{routed.groups}, {routed.gates}, {activated, polls}, {residual, polls}},
                     .outputs = outputs,
                     .vectors = {down_.bias},
                     .matrices = down_.matrices,
                     .tasks = tasks})[0];
  }

  int hidden_;
  int experts_;
  int choices_;
  int ffn_;
  Router router_;
  Activation activation_;
  float swiglu_limit_;
  NormWeights norm_;
  Matrix logits_;
  Vector selection_bias_;
  DeclaredExperts up_;
  DeclaredExperts down_;
  Tally tally_;
  std::optional<SharedNetwork> shared_;
};

}  // namespace

Build ExpertsBlock::operator()(Declarations& declare) const {
  check_experts_block(*this);
  return Mixture(declare, *this);
}

}  // namespace everkernel::family
