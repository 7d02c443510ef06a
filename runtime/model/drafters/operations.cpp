// The operations of <everkernel/drafter.hpp>.
#include <everkernel/drafter.hpp>

#include <optional>
#include <vector>

#include "kernels/built_in.hpp"
#include "kernels/draft/types.hpp"

namespace everkernel::family {
namespace {

std::vector<Value> carry(StepBuilder& step, State state, int width, std::optional<Value> current, bool recalls) {
  detail::require_rule(!current || current->type == DataType::fp32, "Only a Value of fp32 can be remembered.");
  Operation operation{.states = {state}};
  if (current) operation.inputs.push_back({*current});
  if (recalls) operation.outputs.push_back({width});
  operation.tasks = [width](const Operands& on) {
    detail::CarryArguments arguments{.state_rows = on.state_rows, .states = on.states[0].as<float>(), .width = width};
    if (!on.inputs.empty()) arguments.current = on.inputs[0].as<float>();
    if (!on.outputs.empty()) arguments.earlier = on.outputs[0].as<float>();
    return std::vector{detail::carry_rows_type()(arguments)};
  };
  detail::require_rule(step.bytes_of(state) == sizeof(float) * width, "A remembered Value must fill its State.");
  return step.add(operation);
}

}  // namespace

Value join_columns(StepBuilder& step, const std::vector<Value>& values) {
  Operation operation{.outputs = {{}}};
  for (const Value& value : values) {
    detail::require_rule(value.type == DataType::fp32, "Only Values of fp32 can be joined.");
    operation.inputs.push_back({.value = value, .can_poll = true});
    operation.outputs[0].width += value.width;
  }
  operation.tasks = [values, all = operation.outputs[0].width](const Operands& on) {
    std::vector<Task> tasks;
    int first = 0;
    for (const Operand& input : on.inputs) {
      const int width = values[tasks.size()].width;
      tasks.push_back(detail::copy_columns_type()(
          {input.handed<float>(), on.sequences, on.outputs[0].as<float>(), width, all, first}));
      first += width;
    }
    return tasks;
  };
  return step.add(operation).front();
}

void remember(StepBuilder& step, State state, Value value) { carry(step, state, value.width, value, false); }

Value recall(StepBuilder& step, State state, int width) { return carry(step, state, width, {}, true).front(); }

Value delay(StepBuilder& step, State state, Value value) {
  return carry(step, state, value.width, value, true).front();
}

}  // namespace everkernel::family
