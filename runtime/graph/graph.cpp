#include <everkernel/graph.hpp>

#include <fmt/core.h>

#include "runtime/graph/private.hpp"

namespace everkernel {
namespace {

/// The Graph stays whole even if `body` throws.
void add_body(detail::Segments& segments, const std::function<void()>& body) {
  try {
    body();
  } catch (...) {
    segments.end();
    throw;
  }
  segments.end();
}

}  // namespace

detail::GraphState& detail::state_of(Graph& graph) {
  std::shared_ptr<GraphState>& state = Private::state(graph);
  if (!state) state = std::make_shared<GraphState>();
  return *state;
}

Graph::Graph() : state_(std::make_shared<detail::GraphState>()) {}

TaskId Graph::add(Task task) { return add(std::vector{std::move(task)}); }

TaskId Graph::add(const std::vector<Task>& tasks) {
  if (tasks.empty()) throw InvalidArgument("Graph::add was given no task.");
  if (detail::state_of(*this).nodes.size() + tasks.size() > kMaxTasks) {
    throw InvalidArgument(fmt::format("A Graph holds at most {} tasks. Split it into several.", kMaxTasks));
  }
  for (const Task& task : tasks) state_->nodes.push_back({task, {}, state_->segments.add_task()});
  return {state_, static_cast<std::uint32_t>(state_->nodes.size() - 1)};
}

void Graph::repeat(const LoopOptions& options, const std::function<void()>& body) {
  detail::state_of(*this).segments.begin_loop(options);
  add_body(std::shared_ptr(state_)->segments, body);
}

void Graph::when(Span<const std::uint32_t> word, const std::function<void()>& body) {
  detail::state_of(*this).segments.begin_condition(word);
  add_body(std::shared_ptr(state_)->segments, body);
}

TaskId TaskId::after(const TaskId& earlier) const {
  if (earlier.graph_ != graph_ || earlier.index_ >= index_) {
    throw InvalidArgument("A task can only come after one that was added to the same Graph before it.");
  }
  graph_->nodes[index_].after.push_back(earlier.index_);
  return *this;
}

}  // namespace everkernel
