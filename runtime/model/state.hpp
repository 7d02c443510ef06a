// What the copies of a Model share.
#pragma once

#include <memory>
#include <vector>

#include "runtime/model/config.hpp"
#include "runtime/step/weights.hpp"
#include "runtime/step/workspace.hpp"

namespace everkernel::detail {

struct ModelSource;

struct ModelState {
  Runtime runtime;
  Config config;
  std::vector<Buffer<std::byte>> memory;
  Weights weights;
};

std::shared_ptr<const ModelState> load_model(Runtime runtime, const ModelSource& source, const LoadOptions& options);

/// The blocks and the head, for a step whose buffers have been checked. Throws InvalidArgument.
Dataflow record_step(const ModelState& model, const ForwardStep& step);

/// It refers to `model`.
TrialStep trial_steps(const ModelState& model, const CacheFormat& format);

}  // namespace everkernel::detail
