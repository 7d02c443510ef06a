// DrafterPrograms: the commands that a drafter adds before and after a step.
#pragma once

#include <optional>
#include <vector>

#include "runtime/decode/runner/drafter_memory.hpp"
#include "runtime/decode/runner/program_batch.hpp"
#include "runtime/decode/runner/step_memory.hpp"

namespace everkernel::detail {

/// A Program, and the task of it whose arguments each submit gives.
template <class Arguments>
struct PassProgram {
  int rows = 0;
  std::optional<TaskId> task{};
  Arguments arguments{};
  Program program{};
};

/// Each list has the narrowest first.
struct DrafterPrograms {
  /// Adds to `batch` what fills in the Programs.
  DrafterPrograms(const Model& model, const DecoderOptions& options, const Sizes& sizes, const StepMemory& step,
                  const DrafterMemory& own, ProgramBatch& batch);

  /// Begins a matched step: BeginStep, and then the task.
  PassProgram<AcceptArguments> begin;
  std::optional<TaskId> begin_step;
  /// Drafts a block, or with a Markov head only leaves its logits.
  PassProgram<BeginPassArguments> block;
  /// Drafts one token of each sequence.
  std::vector<PassProgram<BeginPassArguments>> turns;
  /// Takes the rows of the step before it.
  std::vector<PassProgram<BeginPassArguments>> follow;
  /// Takes rows that the host gives.
  std::vector<PassProgram<BeginStepArguments>> catch_up;
};

}  // namespace everkernel::detail
