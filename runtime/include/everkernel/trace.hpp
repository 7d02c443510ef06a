// Trace: what each SM did, and when.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace everkernel {
namespace detail {
struct Timeline;
struct Private;
}  // namespace detail

/// Where the time of some tasks went. Each figure is a sum over the tasks.
struct TaskTimes {
  std::string type;  ///< With its parameters.
  std::uint64_t tasks;
  /// What the tasks' `load` copied. On the CPU, which has no loader, the size of their Constant views.
  std::uint64_t bytes;
  /// On the critical path: from the latest end of any task before it in its run, to the task's own end on its last SM.
  double path_us;
  /// The part of `path_us` before any SM had entered the task.
  double waiting_us;
};

/// The runs of commands that Runtime::take_trace found recorded in full.
class Trace {
 public:
  Trace() = default;

  /// The timeline, in the Trace Event format that Perfetto opens.
  [[nodiscard]] std::string json() const;

  /// An entry for each task type, the costliest first. A type has several if its tasks' bytes lie between different
  /// powers of two.
  [[nodiscard]] std::vector<TaskTimes> times() const;

  /// `times` as a table, with each task's floor: its bytes at this speed.
  /// Throws InvalidArgument unless the speed is above 0.
  [[nodiscard]] std::string summary(double bytes_per_second) const;

 private:
  friend struct detail::Private;
  std::shared_ptr<const detail::Timeline> state_;
};

}  // namespace everkernel
