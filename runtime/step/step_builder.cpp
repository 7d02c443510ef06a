#include <everkernel/step_builder.hpp>

#include <algorithm>
#include <utility>

#include "kernels/built_in.hpp"
#include "runtime/step/recording.hpp"

namespace everkernel::family {
namespace {

constexpr std::int64_t kMostScratchBytes = std::int64_t{1} << 40;

/// All but the values and the scratch, which have no memory yet.
Operands fixed_operands(const detail::Recording& recording, const Operation& operation) {
  const ForwardStep& step = recording.step();
  Operands operands{step.rows, step.sequences.slice(0, step.rows), step.live_rows.slice(0, 1),
                    step.state_rows.slice(0, step.rows)};
  for (const Vector vector : operation.vectors) operands.vectors.push_back(recording.placed(vector));
  for (const State state : operation.states) operands.states.push_back(recording.placed(state));
  for (const Tally tally : operation.tallies) operands.tallies.push_back(recording.placed(tally));
  for (const Matrix matrix : operation.matrices) {
    const detail::PlacedMatrix& placed = recording.placed(matrix);
    if (!placed.order.empty()) {
      throw InvalidArgument(
          "This checkpoint reorders a matrix's columns, which only StepBuilder::linear undoes. Use that, or declare "
          "the matrix in a stack of several.");
    }
    operands.matrices.push_back(placed.members[matrix.member]);
  }
  return operands;
}

void check_operation(const detail::Recording& recording, const Operation& operation) {
  if (!operation.tasks) throw InvalidArgument("An Operation needs its `tasks`.");
  const Scratch& scratch = operation.scratch;
  detail::require_range("Scratch::bytes", static_cast<std::int64_t>(scratch.bytes), 0, kMostScratchBytes);
  if (scratch.bytes > 0 && (scratch.name.empty() || scratch.name.starts_with("everkernel."))) {
    throw InvalidArgument("A Scratch needs a name, and one that does not start with \"everkernel.\".");
  }
  for (const Input& input : operation.inputs) recording.check("An input of an Operation", input.value);
  for (const Output& output : operation.outputs) {
    if (!output.updates) continue;
    detail::require_range("Output::updates", *output.updates, 0, std::ssize(operation.inputs) - 1);
    const Input& updated = operation.inputs[*output.updates];
    recording.check("The input that an Output updates", updated.value, output.width, output.type);
    if (updated.can_poll || std::ranges::count(operation.outputs, output.updates, &Output::updates) > 1) {
      throw InvalidArgument("An input that is updated cannot be polled, and only one Output can update it.");
    }
  }
}

std::vector<Operand> public_operands(const std::vector<detail::NodeOperand>& given) {
  std::vector<Operand> operands;
  operands.reserve(given.size());
  for (const detail::NodeOperand& operand : given) {
    operands.push_back({operand.data, operand.link == detail::Link::polled});
  }
  return operands;
}

}  // namespace

int StepBuilder::rows() const { return recording_.step().rows; }

DataType StepBuilder::type() const { return recording_.type(); }

float StepBuilder::norm_epsilon() const { return recording_.norm_epsilon(); }

bool StepBuilder::is_drafting() const { return recording_.role().is_drafting; }

std::size_t StepBuilder::bytes_of(State state) const { return recording_.declared(state); }

Value StepBuilder::linear(Matrix matrix, Value input, const LinearOptions& options) {
  return record_linear(recording_, recording_.all_rows(), matrix, input, options);
}

Value StepBuilder::attention(Pages pages, Value qkv, const AttentionOptions& options) {
  return record_attention(recording_, pages, qkv, options);
}

void StepBuilder::append(Pages pages, Value qkv, const AttentionOptions& options) {
  record_append(recording_, pages, qkv, options);
}

Value StepBuilder::norm(const NormWeights& weights, Value input, std::optional<Value> residual) {
  return record_norm(recording_, recording_.all_rows(), input, {.weights = weights, .residual = residual});
}

Value StepBuilder::embed(Matrix table, float scale, int fallback) {
  return record_embedding(recording_, table, scale, fallback);
}

std::vector<Value> StepBuilder::add(const Operation& operation) {
  check_operation(recording_, operation);
  detail::StepNode node{.scratch = {operation.scratch.name, operation.scratch.bytes}};
  node.tasks = [fixed = fixed_operands(recording_, operation), make = operation.tasks](const detail::NodeOperands& on) {
    Operands operands = fixed;
    operands.inputs = public_operands(on.inputs);
    operands.outputs = public_operands(on.outputs);
    operands.scratch = on.scratch;
    return make(operands);
  };
  for (const Input& input : operation.inputs) node.inputs.push_back({input.value.index, input.can_poll});

  std::vector<Value> values;
  for (const Output& output : operation.outputs) {
    const Value value = values.emplace_back(recording_.new_value(rows(), output.width, output.type));
    node.outputs.push_back({.value = value.index,
                            .can_hand_off = output.can_hand_off,
                            .may_overwrite = output.updates,
                            .updates = output.updates.has_value()});
  }
  recording_.add(std::move(node));
  return values;
}

void StepBuilder::keep(const std::string& name, Value value) { recording_.keep(name, value); }

Value StepBuilder::kept(const std::string& name) const { return recording_.kept(name); }

}  // namespace everkernel::family
