// A command's way through the loops and conditions of its Program. Each clerk follows it, and so does the herald, who
// reads the words and tells the clerks.
#pragma once

#include <device/protocol/layout.hpp>

namespace everkernel::detail {

class Route {
 public:
  /// Goes to the first segment, for a command's first run or for a further one.
  EVERKERNEL_PORTABLE void begin_run(const Launch& launch, const Command& command, bool is_first) {
    iterations_[0] = is_first ? 0 : iterations_[0] + 1;
    go_to(launch, command, 0);
  }

  [[nodiscard]] EVERKERNEL_PORTABLE std::uint32_t segment() const { return segment_; }
  /// Whether the run ends with this segment.
  [[nodiscard]] EVERKERNEL_PORTABLE bool is_last() const { return !has_branch_; }
  /// The branch at the end of this segment.
  [[nodiscard]] EVERKERNEL_PORTABLE const Branch& branch() const { return branch_; }

  /// Of the innermost loop around this segment, or else of the command.
  [[nodiscard]] EVERKERNEL_PORTABLE std::uint32_t iteration() const {
    // An index that is no constant would move the array out of the registers.
    std::uint32_t found = 0;
    for (int depth = 0; depth <= kMaxLoopDepth; ++depth) found |= depth == branch_.depth ? iterations_[depth] : 0;
    return found;
  }

  /// Whether the way on depends on the branch's word.
  [[nodiscard]] EVERKERNEL_PORTABLE bool asks() const { return branch_.word != nullptr && !is_spent(); }

  /// For an iteration that has had no round of its own.
  EVERKERNEL_PORTABLE void count_lap(int depth) { ++iterations_[depth]; }

  /// Goes to the next segment. `enters` says whether the word lets the branch's body run, and is true if none was
  /// asked.
  EVERKERNEL_PORTABLE void advance(const Launch& launch, const Command& command, bool enters) {
    const bool jumps = branch_.ends_loop() ? enters && !is_spent() : !enters;
    for (int depth = 1; depth <= kMaxLoopDepth; ++depth) {
      if (depth == branch_.depth && branch_.ends_loop()) iterations_[depth] = jumps ? iterations_[depth] + 1 : 0;
    }
    const std::uint32_t next = jumps ? branch_.target : segment_ + 1;
    if (next != segment_) go_to(launch, command, next);
  }

 private:
  [[nodiscard]] EVERKERNEL_PORTABLE bool is_spent() const {
    return branch_.ends_loop() && branch_.runs != kEndlessRuns && iteration() + 1 == branch_.runs;
  }

  EVERKERNEL_PORTABLE void go_to(const Launch& launch, const Command& command, std::uint32_t segment) {
    segment_ = static_cast<std::uint16_t>(segment);
    has_branch_ = segment < command.branches;
    branch_ = {};
    if (!has_branch_) return;
    branch_ =
        reinterpret_cast<const Branch*>(command.program + std::size_t{command.branches + 1U} * launch.sms)[segment];
  }

  Branch branch_{};
  std::uint32_t iterations_[kMaxLoopDepth + 1] = {};  // Of the command, and of each loop that it is in.
  std::uint16_t segment_ = 0;
  bool has_branch_ = false;
};

}  // namespace everkernel::detail
