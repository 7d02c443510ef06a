#include "runtime/graph/segments.hpp"

#include <fmt/core.h>

namespace everkernel::detail {
namespace {

const std::uint32_t* aligned_word(const char* name, Span<const std::uint32_t> span) {
  if (span.empty()) return nullptr;
  if (span.data() == nullptr || reinterpret_cast<std::uintptr_t>(span.data()) % alignof(std::uint32_t) != 0) {
    throw InvalidArgument(fmt::format("{} must be aligned to 4 bytes, and not null.", name));
  }
  return span.data();
}

}  // namespace

std::uint32_t run_limit(const char* name, std::optional<std::uint32_t> runs, bool has_until) {
  if (!runs) return has_until ? kEndlessRuns : 1;
  if (*runs == 0 || *runs == kEndlessRuns) {
    throw InvalidArgument(fmt::format("{} must be from 1 to {}.", name, kEndlessRuns - 1));
  }
  return *runs;
}

std::uint16_t Segments::add_task() {
  has_tasks_ = true;
  return current();
}

void Segments::begin_loop(const LoopOptions& options) {
  if (options.until.empty() && !options.runs) throw InvalidArgument("A loop needs `until`, `runs` or both.");
  if (open_loops_ == kMaxLoopDepth) throw InvalidArgument(fmt::format("Loops nest at most {} deep.", kMaxLoopDepth));
  const std::uint32_t* word = aligned_word("A loop's `until`", options.until);
  const std::uint32_t runs = run_limit("A loop's `runs`", options.runs, word != nullptr);
  count_one_more();
  if (has_tasks_) end_segment({});
  open_.push_back({.loop_end = {.word = word, .runs = runs, .target = current()}});
  ++open_loops_;
}

void Segments::begin_condition(Span<const std::uint32_t> word) {
  if (word.empty()) throw InvalidArgument("A condition needs a word, but its span is empty.");
  const Branch branch{.word = aligned_word("A condition's word", word)};
  count_one_more();
  open_.push_back({.opening = current()});
  end_segment(branch);
}

void Segments::end() {
  if (open_.empty()) throw InvalidArgument("There is no loop or condition to end.");
  const Open ended = open_.back();
  open_.pop_back();
  if (ended.loop_end.ends_loop()) {
    end_segment(ended.loop_end);
    --open_loops_;
  } else {
    if (has_tasks_) end_segment({});
    branches_[ended.opening].target = current();
  }
}

std::span<const Branch> Segments::branches() const {
  if (!open_.empty()) throw InvalidArgument("A loop or a condition of this Graph has not been ended.");
  return branches_;
}

void Segments::count_one_more() {
  if (loops_and_conditions_ == Graph::kMaxLoopsAndConditions) {
    throw InvalidArgument(fmt::format("A Graph holds at most {} loops and conditions.", loops_and_conditions_));
  }
  ++loops_and_conditions_;
}

void Segments::end_segment(Branch branch) {
  branch.depth = open_loops_;
  branches_.push_back(branch);
  has_tasks_ = false;
}

}  // namespace everkernel::detail
