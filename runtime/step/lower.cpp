// Turns the nodes of a linked and allocated step into tasks.
#include <optional>
#include <utility>
#include <vector>

#include "kernels/clear/clear.hpp"
#include "kernels/norm/norm.hpp"
#include "runtime/step/dataflow.hpp"

namespace everkernel::detail {
namespace {

/// For its writer, or for one of its uses.
NodeOperand operand_of(const Dataflow& flow, const ValueMemory& memory, int index, std::optional<ValueUse> use) {
  const FlowValue& value = flow.values[index];
  NodeOperand operand{memory.values[index], value.link};
  if (const std::optional<ValueUse> asker = value.companion_for; asker && (!use || use == asker)) {
    operand.companion = memory.companions[index];
    operand.companion_gains = flow.nodes[asker->node].inputs[asker->input].companion.gains;
  }
  return operand;
}

void copy_unless_there(std::vector<Task>& tasks, const FlowValue& value, Span<void> from, Span<void> to) {
  if (from.data() == to.data()) return;
  tasks.push_back(norm({value.rows, value.width, {from, value.type}, {to, value.type}}));
}

}  // namespace

std::vector<Task> lower_step(const Dataflow& flow, const ValueMemory& memory, const Scratches& scratches) {
  std::vector<Task> tasks;
  if (!memory.polled.empty()) tasks.push_back(clear(memory.polled));
  for (int index = 0; index < std::ssize(flow.nodes); ++index) {
    const StepNode& node = flow.nodes[index];
    if (node.pruned) continue;
    NodeOperands operands{.hides_scratch = node.scratch.hidden};
    if (node.scratch.bytes > 0) operands.scratch = scratches.at(node.scratch.name).slice(0, node.scratch.bytes);
    for (int input = 0; input < std::ssize(node.inputs); ++input) {
      operands.inputs.push_back(operand_of(flow, memory, node.inputs[input].value, ValueUse{index, input}));
    }
    for (const NodeOutput& output : node.outputs) {
      const NodeOperand& written = operands.outputs.emplace_back(operand_of(flow, memory, output.value, std::nullopt));
      if (!output.updates) continue;
      copy_unless_there(tasks, flow.values[output.value], operands.inputs[*output.may_overwrite].data, written.data);
    }
    for (Task& task : node.tasks(operands)) tasks.push_back(std::move(task));
  }
  if (flow.returns_result) {
    copy_unless_there(tasks, flow.values[flow.result], memory.values[flow.result], memory.values.front());
  }
  return tasks;
}

}  // namespace everkernel::detail
