// A command's way through the loops and conditions of its Program. Each clerk follows it, and so does the herald, who
// reads the words and tells the clerks.
#pragma once

#include <device/protocol/layout.hpp>

namespace everkernel::detail {

class Route {
 public:
  /// Goes to the first segment, for a command's first run or for a further one. The run before must have ended.
  EVERKERNEL_PORTABLE void begin_run(const Launch& launch, const Command& command, bool is_first) {
    iteration_ = is_first ? 0 : iteration_ + 1;
    if (command.branches > 0) go_to(launch, command, 0);
  }

  [[nodiscard]] EVERKERNEL_PORTABLE std::uint32_t segment() const { return segment_; }
  /// Whether the run ends with this segment.
  [[nodiscard]] EVERKERNEL_PORTABLE bool is_last() const { return !has_branch_; }
  /// The branch at the end of this segment.
  [[nodiscard]] EVERKERNEL_PORTABLE const Branch& branch() const { return branch_; }

  /// Of the innermost loop around this segment, or else of the command.
  [[nodiscard]] EVERKERNEL_PORTABLE std::uint32_t iteration() const { return iteration_; }

  /// Whether the way on depends on the branch's word.
  [[nodiscard]] EVERKERNEL_PORTABLE bool asks() const { return branch_.word != nullptr && !is_spent(); }

  /// For iterations of the loop that ends here, and that have had no rounds of their own.
  EVERKERNEL_PORTABLE void skip_to(std::uint32_t iteration) { iteration_ = iteration; }

  /// Goes to the next segment. `enters` says whether the word lets the branch's body run, and is true if none was
  /// asked.
  EVERKERNEL_PORTABLE void advance(const Launch& launch, const Command& command, bool enters) {
    const bool jumps = branch_.ends_loop() ? enters && !is_spent() : !enters;
    if (branch_.ends_loop()) iteration_ = jumps ? iteration_ + 1 : 0;
    const std::uint32_t next = jumps ? branch_.target : segment_ + 1;
    if (next != segment_) go_to(launch, command, next);
  }

 private:
  [[nodiscard]] EVERKERNEL_PORTABLE bool is_spent() const {
    return branch_.ends_loop() && branch_.runs != kEndlessRuns && iteration_ + 1 == branch_.runs;
  }

  EVERKERNEL_PORTABLE void go_to(const Launch& launch, const Command& command, std::uint32_t segment) {
    const int from = branch_.depth;
    segment_ = static_cast<std::uint16_t>(segment);
    has_branch_ = segment < command.branches;
    const auto* branches =
        reinterpret_cast<const Branch*>(command.program + std::size_t{command.branches + 1U} * launch.sms);
    branch_ = has_branch_ ? branches[segment] : Branch{};
    if (branch_.depth == from) return;

    // An index that is no constant would move the array out of the registers.
    std::uint32_t found = 0;
    for (int depth = 0; depth < kMaxLoopDepth; ++depth) {
      found |= depth == branch_.depth ? others_[depth] : 0;
      others_[depth] = depth == from ? iteration_ : others_[depth];
    }
    iteration_ = found;
  }

  Branch branch_{};
  std::uint32_t iteration_ = 0;
  /// The iterations at the other depths. A loop that has been left is at 0, and the deepest has none inside it.
  std::uint32_t others_[kMaxLoopDepth] = {};
  std::uint16_t segment_ = 0;
  bool has_branch_ = false;
};

}  // namespace everkernel::detail
