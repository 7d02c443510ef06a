// Cuts a Graph into segments at its loops and conditions, as it is written.
#pragma once

#include <everkernel/graph.hpp>

#include <span>
#include <vector>

#include "device/protocol/layout.hpp"

namespace everkernel::detail {

/// The most runs, as the device takes it. Throws InvalidArgument, in which `name` stands for `runs`.
std::uint32_t run_limit(const char* name, std::optional<std::uint32_t> runs, bool has_until);

/// A call that throws InvalidArgument changes nothing.
class Segments {
 public:
  /// Returns the segment that the Graph's next task is in.
  std::uint16_t add_task();

  void begin_loop(const LoopOptions& options);
  void begin_condition(Span<const std::uint32_t> word);
  /// Ends the innermost loop or condition.
  void end();

  /// One for each segment but the last. Throws InvalidArgument while a loop or a condition is open.
  [[nodiscard]] std::span<const Branch> branches() const;

 private:
  struct Open {
    Branch loop_end;      // It ends no loop if this is a condition.
    std::size_t opening;  // The condition's branch.
  };

  void count_one_more();
  void end_segment(Branch branch);
  [[nodiscard]] std::uint16_t current() const { return static_cast<std::uint16_t>(branches_.size()); }

  std::vector<Branch> branches_;
  std::vector<Open> open_;
  std::size_t loops_and_conditions_ = 0;
  std::uint16_t open_loops_ = 0;
  bool has_tasks_ = false;  // The current segment.
};

}  // namespace everkernel::detail
