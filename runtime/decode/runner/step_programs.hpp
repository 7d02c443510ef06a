// StepPrograms: a Program for each size of step.
#pragma once

#include "kernels/sampling/arguments.hpp"
#include "runtime/decode/runner/program_batch.hpp"
#include "runtime/decode/runner/step_memory.hpp"
#include "runtime/decode/runner/step_shapes.hpp"

namespace everkernel::detail {

struct StepProgram {
  StepShape shape;
  std::optional<TaskId> begin{};
  std::optional<TaskId> sampler{};
  SamplingArguments sampling{};
  Program program{};
};

class StepPrograms {
 public:
  /// Compiles them, and all that `batch` has already. The steps write the `taps` that a drafter reads.
  StepPrograms(const Model& model, const DecoderOptions& options, const Sizes& sizes, const StepMemory& memory,
               std::optional<Span<float>> taps, ProgramBatch& batch);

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
