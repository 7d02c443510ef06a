// A Decoder's device memory, and the Programs that work on it.
#pragma once

#include <everkernel/decoder.hpp>

#include "kernels/sampling/arguments.hpp"
#include "kernels/step/begin_step.hpp"

namespace everkernel::detail {

/// Each table has kStepRows rows.
struct StepMemory {
  /// Throws OutOfMemory or InvalidArgument.
  StepMemory(const Model& model, const DecoderOptions& options);

  std::size_t pages;
  std::size_t pages_per_slot;
  Buffer<std::byte> cache;
  Buffer<std::uint32_t> workspace;
  Buffer<std::uint32_t> sampling_scratch;
  Buffer<StepDescriptor> descriptor;
  Buffer<std::int32_t> page_table;
  Buffer<float> hidden;
  Buffer<float> final_hidden;
  Buffer<float> logits;
  Buffer<std::uint32_t> counts;
  Buffer<float> bias;
  Buffer<std::uint32_t> masks;
  Buffer<SamplingResult> sampled;
  Buffer<SamplingResult> host_results;  ///< One table per flight.

  /// With every row unused.
  template <int kRows>
  [[nodiscard]] BeginStepArguments<kRows> begin_arguments() const {
    return {.step = descriptor,
            .page_table = page_table,
            .sampled = sampled,
            .pages_per_slot = static_cast<std::int32_t>(pages_per_slot)};
  }
};

/// Row `row` of a table of kStepRows rows.
template <class T>
Span<T> row_of(const Span<T>& table, std::size_t row) {
  const std::size_t width = table.size() / kStepRows;
  return table.slice(row * width, width);
}

struct StepProgram {
  int rows;
  TaskId begin;
  std::optional<TaskId> sampler{};
  SamplingArguments sampling{};
  Program program{};
};

class StepPrograms {
 public:
  /// Compiles them all in one run of the compiler.
  StepPrograms(const Model& model, const DecoderOptions& options, const StepMemory& memory);

  /// The smallest that takes so many rows.
  [[nodiscard]] const StepProgram& forward(std::size_t rows, bool needs_logits) const;
  /// Only draws, from the logits that forward(rows, true) left.
  [[nodiscard]] const StepProgram& draw(std::size_t rows) const;

  [[nodiscard]] const Program& transfer() const { return transfer_; }
  [[nodiscard]] const TaskId& transfer_task() const { return *transfer_task_; }

 private:
  std::vector<StepProgram> steps_;  // The buckets, the same that only draw, and the largest without logits.
  Program transfer_;
  std::optional<TaskId> transfer_task_;
};

}  // namespace everkernel::detail
