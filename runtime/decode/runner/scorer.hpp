// Scorer: the log-probabilities of a step's input. A step has logits for few of its rows, but leaves the hidden state
// of all. So the head and the sampler run again on those, a batch at a time, with each row's token forced.
#pragma once

#include <span>

#include "kernels/sampling/arguments.hpp"
#include "runtime/decode/runner/step_memory.hpp"
#include "runtime/decode/runner/uploader.hpp"
#include "runtime/decode/step_plan.hpp"

namespace everkernel::detail {

class Scorer {
 public:
  /// It compiles nothing that the widest Program of a step lacks.
  Scorer(const Model& model, const DecoderOptions& options, const Sizes& sizes, const StepMemory& memory);

  /// Follows the plan's step, and overwrites its logits. Fills in the `scores` of `results`, one for each range.
  void submit(const StepPlan& plan, Uploader& uploader, std::span<RangeResult> results);

 private:
  void submit_batch(Uploader& uploader, Span<SamplingResult> results);

  // For each row of a batch, on the host and on the device.
  std::vector<SamplingRow> gathered_requests_;
  std::vector<std::int32_t> gathered_rows_;
  Buffer<SamplingRow> requests_;
  Buffer<std::int32_t> rows_;
  Buffer<SamplingResult> results_;

  Buffer<std::int32_t> live_rows_;
  Buffer<SamplingResult> host_results_;  // Pinned, for each queued plan.
  SamplingArguments sampling_;
  std::optional<TaskId> sampler_;
  Program program_;
};

}  // namespace everkernel::detail
