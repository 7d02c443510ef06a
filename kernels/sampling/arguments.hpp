// The sampling task's arguments.
#pragma once

#include <everkernel/sampling_row.hpp>
#include <everkernel/view.hpp>

namespace everkernel {
struct Sampling;
template <class Arguments>
class TaskType;
}  // namespace everkernel

namespace everkernel::detail {

struct SamplingArguments {
  In<float> logits;
  In<SamplingRow> requests;
  Out<SamplingResult> results;
  Out<SamplingResult> results_copy;
  InOut<void> scratch;
  InOut<std::uint32_t> counts;
  In<float> bias;
  In<std::uint32_t> masks;
  std::int32_t rows = 0;
  std::int32_t vocabulary = 0;
};

#ifndef __CUDACC__
/// What `sample` gives its task, for a Change. It allocates nothing unless it throws InvalidArgument.
SamplingArguments sampling_arguments(const Sampling& description);
TaskType<SamplingArguments> sampling_type();
#endif

}  // namespace everkernel::detail
