// DrafterRunner: the Runner's part for a drafter. A step with its drafts is these commands:
//
//   [catch up] -> begin -> draft, once or for each token -> the step itself -> follow
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "runtime/decode/runner/drafter_programs.hpp"
#include "runtime/decode/runner/uploader.hpp"
#include "runtime/decode/step_plan.hpp"

namespace everkernel::detail {

class DrafterRunner {
 public:
  /// It can submit once `batch` has been compiled.
  DrafterRunner(const Model& model, const DecoderOptions& options, const Sizes& sizes, const StepMemory& memory,
                ProgramBatch& batch);
  DrafterRunner(const DrafterRunner&) = delete;
  DrafterRunner& operator=(const DrafterRunner&) = delete;

  [[nodiscard]] const DrafterMemory& memory() const { return memory_; }

  /// For a page of the first pool.
  void copy_page(const PageCopy& copy, Uploader& uploader) const;
  /// `step` is the BeginStep of the plan, whose entries of the page tables it needs already.
  void catch_up(const StepPlan& plan, const BeginStepArguments& step, Uploader& uploader) const;
  /// All that comes before a matched step.
  void draft(const StepPlan& plan, const BeginStepArguments& step, Uploader& uploader);
  /// After a step whose Program has so many rows.
  void follow(int rows, Uploader& uploader) const;

  /// The drafter's tokens for a range, once the plan's commands have ended.
  [[nodiscard]] std::span<const std::int32_t> drafts(const StepPlan& plan, const RowRange& range) const;

 private:
  void begin(const StepPlan& plan, const BeginStepArguments& step, Uploader& uploader);
  void draft_block(const StepPlan& plan, Uploader& uploader) const;
  void draft_in_turn(const StepPlan& plan, int turn, Uploader& uploader) const;

  std::size_t pages_;
  DrafterMemory memory_;
  DrafterPrograms programs_;
  const family::Drafting& drafting_;
  std::array<std::int32_t, kMatchedRows> stored_states_{};  // By the rows of the latest matched step.
};

}  // namespace everkernel::detail
