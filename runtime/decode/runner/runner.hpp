// Runner: turns a StepPlan into commands, and reads what they bring back. It changes nothing of the Scheduler's.
#pragma once

#include <array>
#include <memory>
#include <span>
#include <vector>

#include "runtime/decode/checked_options.hpp"
#include "runtime/decode/runner/drafter_runner.hpp"
#include "runtime/decode/runner/scorer.hpp"
#include "runtime/decode/runner/step_programs.hpp"
#include "runtime/decode/runner/uploader.hpp"
#include "runtime/decode/step_plan.hpp"

namespace everkernel::detail {

class Runner {
 public:
  Runner(const Model& model, const DecoderOptions& options, const Sizes& sizes);

  /// Allocates the pinned memory that few requests need, for the first that does. Throws OutOfMemory.
  void prepare(const CheckedOptions& options);

  /// Sends what the device lacks for the plan's ranges, then its step. Throws DeviceError.
  void submit(const StepPlan& plan);
  /// The commands of a submitted plan.
  [[nodiscard]] std::span<const Ticket> tickets(const StepPlan& plan) const { return submitted_[plan.index].tickets; }
  /// One for each range. What they point to is there once the tickets are ready, until another plan is submitted.
  [[nodiscard]] std::span<const RangeResult> results(const StepPlan& plan) const {
    return submitted_[plan.index].results;
  }

  /// After a failure, when nothing on the device can be trusted.
  void reset();

 private:
  struct Submitted {
    std::vector<Ticket> tickets;
    std::vector<RangeResult> results;
  };

  Runner(const Model& model, const DecoderOptions& options, const Sizes& sizes, ProgramBatch batch);

  [[nodiscard]] const StepProgram& program_for(const StepPlan& plan) const;
  void copy_pages(std::span<const PageCopy> copies);
  void send_ranges(const StepPlan& plan, const StepShape& shape, BeginStepArguments& begin);
  void send_slot(const RowRange& range);
  bool send_mask(const RowRange& range);
  void send_input(const RowRange& range, int first_row, std::int32_t* tokens);
  Span<TableEntry> send_tables(const StepPlan& plan);
  void fetch_results(const StepPlan& plan);

  Sizes sizes_;
  Model model_;
  StepMemory memory_;
  std::unique_ptr<DrafterRunner> drafter_;  // Null without one.
  StepPrograms programs_;
  Scorer scorer_;
  Uploader uploader_;
  bool workspaces_in_doubt_ = false;
  std::vector<bool> has_options_mask_;  // For each slot, whether its mask is that of its request's options.
  // For each logit row of the latest step's plan, its number in that step's Program.
  std::vector<std::int16_t> places_;
  std::array<Submitted, kMaxPlans> submitted_;
  // For even and odd steps.
  std::array<Buffer<float>, 2> host_logits_;
  std::array<Buffer<float>, 2> host_hidden_;
};

}  // namespace everkernel::detail
