#include "runtime/decode/runner/users_tasks.hpp"

#include <fmt/core.h>

#include <cstdint>
#include <vector>

#include "runtime/graph/private.hpp"

namespace everkernel::detail {

void UsersTasks::add_to(Graph& graph, const StepLogits& step) {
  if (!hook_) return;
  const auto [entry, is_new] = graphs_.try_emplace(step.rows.size());
  if (is_new) hook_(entry->second, step);
  const auto& more = Private::state(entry->second);
  if (!more) return;
  if (!more->segments.branches().empty()) {
    throw InvalidArgument(fmt::format("`{}` cannot add a loop or a condition to a step.", name_));
  }
  std::vector<TaskId> added;
  for (const GraphState::Node& node : more->nodes) {
    const TaskId task = added.emplace_back(graph.add(node.task));
    for (const std::uint32_t earlier : node.after) task.after(added[earlier]);
  }
}

}  // namespace everkernel::detail
