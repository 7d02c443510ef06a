// A matrix product as a node. All that a step knows of a GEMM's links is here.
#include "kernels/gemm/links.hpp"
#include "runtime/step/recording.hpp"

namespace everkernel::detail {
namespace {

/// `shape` lacks only the addresses of its values and its scratch.
std::vector<Task> linear_tasks(const Gemm& shape, const Links& fixed, const NodeOperands& on) {
  const NodeOperand& input = on.inputs.front();
  const NodeOperand& output = on.outputs.front();
  const NodeOperand residual = on.inputs.size() > 1 ? on.inputs[1] : NodeOperand{};
  Gemm gemm = shape;
  const bool is_normed = !input.companion.empty();
  gemm.input = is_normed ? Numbers<const void>(input.companion, gemm.weights.type)
                         : Numbers<const void>(input.data, gemm.input.type);
  gemm.output.data = output.data;
  gemm.residual = residual.data.as<const float>();
  gemm.scratch = on.scratch;
  return linked_gemm(gemm, {.polls_input = input.link == Link::polled,
                            .polls_residual = residual.link == Link::polled,
                            .hands_off = output.link == Link::polled,
                            .tiled_input = input.link == Link::tiled || is_normed,
                            .tiled_output = output.link == Link::tiled,
                            .next_norm = output.companion_gains,
                            .normed = output.companion,
                            .has_own_format = fixed.has_own_format,
                            .matches_one_row = fixed.matches_one_row});
}

StepNode linear_node(const Gemm& gemm, const Links& fixed, family::Value input, std::optional<family::Value> residual,
                     family::Value output) {
  const bool polls = can_poll(gemm);
  StepNode node{
      .inputs = {{.value = input.index, .can_poll = polls, .reads_all = true, .can_take_tiled = can_take_tiled(gemm)}},
      .outputs = {{.value = output.index,
                   .can_hand_off = can_hand_off(gemm),
                   .can_tile = !residual && can_give_tiled(gemm),
                   .can_write_companion = can_give_normed(gemm)}},
      .scratch = {kGemmScratch, gemm.scratch.bytes()},
      .tasks = [gemm, fixed](const NodeOperands& on) { return linear_tasks(gemm, fixed, on); },
      .only_writes_outputs = true};
  if (can_take_normed(gemm)) node.inputs.front().companion = {normed_bytes(gemm.rows, gemm.weights.columns), gemm.norm};
  if (residual) {
    node.inputs.push_back({.value = residual->index, .can_poll = polls});
    if (output.type == DataType::fp32) node.outputs.front().may_overwrite = 1;
  }
  return node;
}

}  // namespace

family::Value record_linear(Recording& recording, const NodeRows& rows, family::Matrix matrix, family::Value input,
                            const family::LinearOptions& options, std::optional<Span<void>> given) {
  const PlacedMatrix& placed = recording.placed(matrix);
  const PackedMatrix& weights = placed.members[matrix.member];
  const int outputs = outputs_of(weights);
  recording.check("The input of linear", input, weights.columns);
  if (options.residual) recording.check("The residual of linear", *options.residual, outputs, DataType::fp32);

  // A GEMM can do only a plain RMSNorm by itself.
  family::NormWeights norm = options.norm;
  if (norm.bias || !placed.order.empty()) {
    input = record_norm(recording, rows, input, {.weights = norm, .order = placed.order, .type = recording.type()});
    norm = {};
  } else if (rows.are_picked) {
    input = record_norm(recording, rows, input, {});
  }

  const Span<const float> biases = recording.placed(recording.declared(matrix).bias);
  const Links fixed{.has_own_format = recording.has_own_format(matrix),
                    .matches_one_row = recording.role().matches_one_row};
  const Gemm gemm{.weights = weights,
                  .rows = rows.count,
                  .input = {{}, input.type},
                  .output = {{}, options.type},
                  .norm = recording.placed(norm.gains),
                  .norm_epsilon = recording.norm_epsilon(),
                  .bias = biases.slice(std::size_t{1} * matrix.member * weights.rows, weights.rows),
                  .live_rows = rows.live,
                  .constant_weights = true,
                  .activation = options.activation,
                  .scratch = {nullptr, fixed.matches_one_row ? 0 : gemm_scratch_bytes(rows.count, weights.columns)}};
  const family::Value output = recording.new_value(rows.count, outputs, options.type, given);
  recording.add(linear_node(gemm, fixed, input, options.residual, output));
  return output;
}

}  // namespace everkernel::detail
