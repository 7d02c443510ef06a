// A norm on its own, or the picking of rows or columns, as a node.
#include "kernels/norm/norm.hpp"

#include "runtime/step/recording.hpp"

namespace everkernel::detail {

family::Value record_norm(Recording& recording, const NodeRows& rows, family::Value input, const NormNode& options) {
  recording.check("The input of norm", input);
  if (options.residual) recording.check("The residual of norm", *options.residual, input.width, options.type);
  const Norm shape{.rows = rows.count,
                   .columns = input.width,
                   .input = {{}, input.type},
                   .output = {{}, options.type},
                   .gains = recording.placed(options.weights.gains),
                   .bias = recording.placed(options.weights.bias),
                   .epsilon = recording.norm_epsilon(),
                   .add = options.residual.has_value(),
                   .picked_rows = rows.picked,
                   .order = options.order,
                   .live_rows = rows.live};
  const auto tasks = [shape](const NodeOperands& on) {
    Norm placed = shape;
    placed.input.data = on.inputs.front().data;
    placed.output.data = on.outputs.front().data;
    return std::vector{norm(placed)};
  };

  const family::Value output = recording.new_value(rows.count, input.width, options.type, options.given);
  StepNode node{.inputs = {{input.index}}, .outputs = {{output.index}}, .tasks = tasks, .only_writes_outputs = true};
  if (options.residual) {
    node.inputs.push_back({options.residual->index});
    node.outputs.front() = {.value = output.index, .may_overwrite = 1, .updates = true};
  }
  recording.add(std::move(node));
  return output;
}

}  // namespace everkernel::detail
