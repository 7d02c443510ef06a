// One step of a model: the positions' embeddings, each block in turn, and the head.
#include <algorithm>
#include <mutex>
#include <tuple>
#include <utility>

#include "kernels/embedding/embedding.hpp"
#include "kernels/scale/scale.hpp"
#include "runtime/model/state.hpp"
#include "runtime/step/recording.hpp"

namespace everkernel::detail {
namespace {

/// What the caller wants of the last hidden state, and where.
struct HeadOutputs {
  NodeRows rows;
  std::optional<Span<void>> logits;
  std::optional<Span<void>> final_hidden;
};

family::Value record_positions(family::StepBuilder& step, family::Matrix table, family::Value hidden) {
  const auto tasks = [](const family::Operands& on) {
    return std::vector{add_positions(on.matrices[0], on.sequences, on.outputs[0].as<float>())};
  };
  return step
      .add({.inputs = {{hidden}},
            .outputs = {{.width = hidden.width, .updates = 0}},
            .matrices = {table},
            .tasks = tasks})
      .front();
}

void record_logit_scaling(Recording& recording, const family::Architecture& model, const NodeRows& rows,
                          family::Value logits) {
  if (model.logit_scale == 1 && model.logit_cap == 0) return;
  const Scaling scaling{
      .width = logits.width, .factor = model.logit_scale, .cap = model.logit_cap, .live_rows = rows.live};
  const family::Value scaled = recording.new_value(rows.count, logits.width, DataType::fp32);
  recording.add({.inputs = {{logits.index}},
                 .outputs = {{.value = scaled.index, .may_overwrite = 0, .updates = true}},
                 .tasks = [scaling](const NodeOperands& on) {
                   return std::vector{scale_rows(on.outputs[0].data.as<float>(), scaling)};
                 }});
}

void record_head(Recording& recording, const Config& config, family::Value hidden, const HeadOutputs& wanted) {
  if (wanted.logits) {
    const family::Value logits =
        record_linear(recording, wanted.rows, config.head, hidden, {.norm = config.final_norm}, wanted.logits);
    record_logit_scaling(recording, config.architecture, wanted.rows, logits);
  }
  if (wanted.final_hidden) {
    record_norm(recording, wanted.rows, hidden, {.weights = config.final_norm, .given = wanted.final_hidden});
  }
}

Dataflow record_with(const ModelState& model, const ForwardStep& step, std::initializer_list<HeadOutputs> heads) {
  const Config& config = model.config;
  Recording recording(config.inventory, model.weights, step, config.info, config.architecture.norm_epsilon);
  family::StepBuilder builder(recording);
  family::Value hidden = recording.input();
  if (config.positions) hidden = record_positions(builder, *config.positions, hidden);
  for (const family::Build& build : config.builds) {
    hidden = build(builder, hidden);
    recording.check("What a block returns", hidden, config.info.hidden, DataType::fp32);
  }

  for (const HeadOutputs& wanted : heads) record_head(recording, config, hidden, wanted);
  return std::move(recording).finish(hidden);
}

HeadOutputs head_outputs_of(const ForwardStep& step) {
  HeadOutputs wanted{{step.rows, step.live_rows}};
  if (!step.logit_rows.empty()) {
    wanted.rows = {static_cast<int>(step.logit_rows.size()), step.live_logit_rows, true, step.logit_rows};
  }
  if (!step.logits.empty()) wanted.logits = step.logits;
  if (!step.final_hidden.empty()) wanted.final_hidden = step.final_hidden;
  return wanted;
}

}  // namespace

Dataflow record_step(const ModelState& model, const ForwardStep& step) {
  Dataflow flow = record_with(model, step, {head_outputs_of(step)});
  if (step.discards_hidden) prune_nodes(flow);
  return flow;
}

Dataflow record_head_step(const ModelState& model, const ForwardStep& step) {
  const Config& config = model.config;
  Recording recording(config.inventory, model.weights, step, config.info, config.architecture.norm_epsilon);
  const family::Value hidden = recording.input();
  record_head(recording, config, hidden, head_outputs_of(step));
  return std::move(recording).finish(hidden);
}

Dataflow record_trial(const ModelState& model, int rows, const CacheFormat& format) {
  const NodeRows most_picked{.count = std::max(rows, kMaxRows), .are_picked = true};
  // A head for all rows and one for picked rows each have values that the other lacks.
  const HeadOutputs of_all{{.count = rows}, Span<void>(), std::nullopt};
  const HeadOutputs of_picked{most_picked, Span<void>(), Span<void>()};
  return record_with(model, {.rows = rows, .cache_format = format}, {of_all, of_picked});
}

TrialSizes trial_sizes(const ModelState& model, const CacheFormat& format) {
  return [&model, format](int rows) {
    MeasuredTrials& trials = *model.trials;
    const std::tuple key(rows, format.page_tokens, format.type);
    std::unique_lock lock(trials.mutex);
    if (const auto known = trials.sizes.find(key); known != trials.sizes.end()) return known->second;
    // A user's block may wait for another thread, as one in Python does.
    lock.unlock();
    StepSizes sizes = measure_step(record_trial(model, rows, format));
    lock.lock();
    return trials.sizes.try_emplace(key, std::move(sizes)).first->second;
  };
}

}  // namespace everkernel::detail
