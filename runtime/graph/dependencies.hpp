// Which tasks of a Graph wait for which.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "runtime/graph/private.hpp"

namespace everkernel::detail {

/// As "task 3 (Cull)".
std::string describe_task(std::size_t index, const TypeRecord& type);

/// Other arguments for the task with this index.
struct ChangedTask {
  std::uint32_t task;
  const void* arguments;
};

class Dependencies {
 public:
  /// Throws InvalidArgument if a task writes what another declares constant. Only device code polls a Handed view, so
  /// without `tasks_poll` that is ordered like any other.
  explicit Dependencies(std::vector<GraphState::Node> nodes, bool tasks_poll = false);

  [[nodiscard]] std::size_t size() const { return nodes_.size(); }
  [[nodiscard]] const Task& task(std::size_t index) const { return nodes_[index].task; }

  /// The tasks that must have ended before `task` runs, without those that the others imply.
  [[nodiscard]] const std::vector<std::uint32_t>& to_run(std::size_t task) const { return to_run_[task]; }
  /// The same, before its `load` runs.
  [[nodiscard]] const std::vector<std::uint32_t>& to_load(std::size_t task) const { return to_load_[task]; }
  /// Whether `later` waits for `earlier`, directly or through others.
  [[nodiscard]] bool precedes(std::size_t earlier, std::size_t later) const;

  /// Throws InvalidArgument if, with these arguments, two tasks would need an order that they do not have.
  void check(std::span<const ChangedTask> changes) const;

 private:
  [[nodiscard]] bool precedes_load(std::size_t earlier, std::size_t later) const;
  [[nodiscard]] std::vector<std::uint32_t> reduce(std::vector<std::uint32_t> tasks) const;
  [[nodiscard]] bool stays(const ChangedTask& change, const ViewField& field) const;
  void check_pair(const ChangedTask& earlier, const ChangedTask& later) const;

  std::vector<GraphState::Node> nodes_;
  std::vector<std::vector<std::uint32_t>> to_run_;
  std::vector<std::vector<std::uint32_t>> to_load_;
  std::vector<std::vector<std::uint64_t>> ancestors_;  // A bit for each earlier task.
};

}  // namespace everkernel::detail
