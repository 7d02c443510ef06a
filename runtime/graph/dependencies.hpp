// Which tasks of a Graph wait for which.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "runtime/graph/private.hpp"
#include "runtime/graph/reduction.hpp"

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

  [[nodiscard]] std::size_t segment(std::size_t task) const { return nodes_[task].segment; }

  /// What must have ended before `task` runs, the latest first, without what the others imply. These are of its own
  /// segment, since segments do not overlap.
  [[nodiscard]] const Nodes& to_run(std::size_t task) const { return to_run_[task]; }
  /// The same, before its `load` runs.
  [[nodiscard]] const Nodes& to_load(std::size_t task) const { return to_load_[task]; }

  [[nodiscard]] std::size_t tasks_and_joins() const { return size() + joins_.size(); }
  [[nodiscard]] bool is_join(Node node) const { return node >= size(); }
  [[nodiscard]] const Nodes& members(Node join) const { return joins_[join - size()]; }

  /// Throws InvalidArgument if, with these arguments, two tasks would need an order that they do not have.
  void check(std::span<const ChangedTask> changes) const;

 private:
  /// A flag for each node.
  using Marks = std::vector<bool>;

  /// The nodes that are ordered with one task.
  struct Relatives {
    Marks before_run;
    Marks before_load;
    Marks after;  // With the task itself.
  };

  /// What of `later` needs `earlier` to have ended, beyond what was planned.
  struct Needs {
    bool run = false;
    bool load = false;
  };

  void add_segment(Node begin, Node end, bool tasks_poll, Reducer& reducer);
  [[nodiscard]] Marks implied_by(Nodes nodes) const;
  [[nodiscard]] Marks implying(Node task) const;
  [[nodiscard]] bool stays(const ChangedTask& change, const ViewField& field) const;
  [[nodiscard]] Needs needs(const ChangedTask& earlier, const ChangedTask& later) const;
  void check_moved(const ChangedTask& change, std::span<const ChangedTask> changes) const;

  std::vector<GraphState::Node> nodes_;
  std::vector<Nodes> to_run_;
  std::vector<Nodes> to_load_;
  std::vector<Nodes> joins_;
};

}  // namespace everkernel::detail
