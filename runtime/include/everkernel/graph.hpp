// Graph: tasks in program order. Dependencies follow from the byte ranges that their views read and write.
#pragma once

#include <everkernel/task.hpp>

#include <functional>
#include <memory>
#include <optional>
#include <type_traits>
#include <vector>

namespace everkernel {
namespace detail {
struct GraphState;
}

/// Names a task of a Graph, and the same task in every Program compiled from that Graph.
class TaskId {
 public:
  /// Also waits for `earlier`, for what no view declares. Throws InvalidArgument unless it was added before this task.
  TaskId after(const TaskId& earlier) const;  // NOLINT(modernize-use-nodiscard)

 private:
  friend class Graph;
  friend struct detail::Private;
  TaskId(std::shared_ptr<detail::GraphState> graph, std::uint32_t index) : graph_(std::move(graph)), index_(index) {}

  std::shared_ptr<detail::GraphState> graph_;
  std::uint32_t index_;
};

/// When a loop ends. Give one of the two, or both.
struct LoopOptions {
  /// It ends if this word is not zero at the end of an iteration. Tasks may set it, and so may the host if it is in
  /// Memory::host.
  Span<const std::uint32_t> until{};
  /// The most iterations, at least 1.
  std::optional<std::uint32_t> runs{};
};

/// Gives the result of running its tasks one by one, while those that do not depend on each other overlap.
class Graph {
 public:
  static constexpr std::size_t kMaxTasks = 16384;
  static constexpr std::size_t kMaxLoopsAndConditions = 256;

  Graph();
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  Graph(Graph&&) = default;
  Graph& operator=(Graph&&) = default;
  ~Graph() = default;

  /// Throws InvalidArgument beyond kMaxTasks.
  TaskId add(Task task);

  /// Adds the tasks of one operation, such as `gemm` returns, or none if it throws. Returns the last.
  TaskId add(const std::vector<Task>& tasks);

  template <class Arguments>
  TaskId add(const TaskType<Arguments>& type, const std::type_identity_t<Arguments>& arguments) {
    return add(type(arguments));
  }

  /// The tasks that `body` adds to this Graph run once, and then again until the loop ends. Loops nest up to 4 deep.
  void repeat(const LoopOptions& options, const std::function<void()>& body);

  /// The tasks that `body` adds to this Graph run only if `word` is not zero when all earlier tasks have ended.
  void when(Span<const std::uint32_t> word, const std::function<void()>& body);

 private:
  friend struct detail::Private;
  std::shared_ptr<detail::GraphState> state_;
};

}  // namespace everkernel
