// StepPrograms: a Program for each size of step.
#pragma once

#include "kernels/sampling/arguments.hpp"
#include "runtime/decode/step_memory.hpp"

namespace everkernel::detail {

struct StepShape {
  int rows;     ///< 0 if it only draws, from the logits of the step before.
  int choices;  ///< If they are fewer than the rows, those that choose are gathered. Else row i is choice i.
  /// The only row has the token of choice 0 of the step before, so its embedding need not wait for BeginStep.
  bool continues = false;
};

struct StepProgram {
  StepShape shape;
  TaskId begin;
  std::optional<TaskId> sampler{};
  SamplingArguments sampling{};
  Program program{};
};

class StepPrograms {
 public:
  /// Compiles them all in one run of the compiler.
  StepPrograms(const Model& model, const DecoderOptions& options, const Sizes& sizes, const StepMemory& memory);

  /// The smallest that takes such a step.
  [[nodiscard]] const StepProgram& find(const StepShape& step) const;

  [[nodiscard]] const Program& transfer() const { return transfer_; }
  [[nodiscard]] const TaskId& transfer_task() const { return *transfer_task_; }

 private:
  std::vector<StepProgram> steps_;  // The quickest first.
  Program transfer_;
  std::optional<TaskId> transfer_task_;
};

}  // namespace everkernel::detail
