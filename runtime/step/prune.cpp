// Finds the nodes whose work nobody sees. Links and memory stay as they are for the whole step, so the others get the
// same tasks as they would anyway.
#include <algorithm>

#include "runtime/step/dataflow.hpp"

namespace everkernel::detail {

void prune_nodes(Dataflow& flow) {
  const auto is_read = [&](const NodeOutput& output) {
    const FlowValue& value = flow.values[output.value];
    return value.given || std::ranges::any_of(value.uses, [&](ValueUse use) { return !flow.nodes[use.node].pruned; });
  };
  std::for_each(flow.nodes.rbegin(), flow.nodes.rend(), [&](StepNode& node) {
    node.pruned = node.only_writes_outputs && std::ranges::none_of(node.outputs, is_read);
  });
  flow.returns_result = false;
}

}  // namespace everkernel::detail
