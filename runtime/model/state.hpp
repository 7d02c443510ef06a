// What the copies of a Model share.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <tuple>
#include <vector>

#include "runtime/model/config.hpp"
#include "runtime/step/recording.hpp"
#include "runtime/step/weights.hpp"
#include "runtime/step/workspace.hpp"

namespace everkernel::detail {

struct ModelSource;

/// Each call of Model::forward asks for some twenty trials, and a Decoder makes as many calls.
struct MeasuredTrials {
  std::mutex mutex;
  std::map<std::tuple<int, int, KvType>, StepSizes> sizes;  ///< By rows and cache format.
};

struct ModelState {
  Runtime runtime;
  Config config;
  std::vector<Buffer<std::byte>> memory;
  Weights weights;
  std::unique_ptr<MeasuredTrials> trials = std::make_unique<MeasuredTrials>();
  std::shared_ptr<const ModelState> drafter{};
};

std::shared_ptr<const ModelState> load_model(Runtime runtime, const ModelSource& source, const LoadOptions& options);

/// The blocks and the head, for a step whose buffers have been checked. Throws InvalidArgument.
Dataflow record_step(const ModelState& model, const ForwardStep& step, const DraftingRole& role);

/// The head alone, on the step's `hidden`.
Dataflow record_head_step(const ModelState& model, const ForwardStep& step);

/// The step that needs most memory among those of this many rows. It has none.
Dataflow record_trial(const ModelState& model, int rows, const CacheFormat& format, const DraftingRole& role = {});

/// Measures each trial once. It refers to `model`.
TrialSizes trial_sizes(const ModelState& model, const CacheFormat& format);

}  // namespace everkernel::detail
