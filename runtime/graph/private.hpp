// The library's way into the private parts of its public classes.
#pragma once

#include <everkernel/graph.hpp>

#include <vector>

#include "runtime/graph/segments.hpp"

namespace everkernel::detail {

struct GraphState {
  struct Node {
    Task task;
    std::vector<std::uint32_t> after;
    std::uint16_t segment = 0;
  };
  std::vector<Node> nodes;
  Segments segments;
};

/// A Graph that has been moved from gets a new one.
GraphState& state_of(Graph& graph);

// Templates, so that this header need not know the classes of the layers above it.
struct Private {
  /// Of a Graph, a Program, a Trace or a Model.
  static auto& state(auto& object) { return object.state_; }
  static auto& engine(auto& runtime) { return runtime.engine_; }
  static auto& loop(auto& decoder) { return decoder.loop_; }

  static Task task(std::shared_ptr<const TypeRecord> type, std::span<const std::byte> arguments) {
    return {std::move(type), arguments};
  }
  static void install(auto& runtime, const auto& type, const auto& code) { runtime.install(type, code); }
  static const std::shared_ptr<const TypeRecord>& type(const Task& task) { return task.type_; }
  static std::span<const std::byte> arguments(const Task& task) { return task.arguments_; }

  static const GraphState* graph(const TaskId& id) { return id.graph_.get(); }
  static std::uint32_t index(const TaskId& id) { return id.index_; }

  static const TaskId& changed_task(const auto& change) { return change.task_; }
  static const Task* replacement(const auto& change) { return change.replacement_; }
  static const void* changed_arguments(const auto& change) { return change.arguments_; }
  static const std::type_info* changed_type(const auto& change) { return change.type_; }
};

}  // namespace everkernel::detail
