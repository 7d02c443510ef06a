// One step of a model: the positions' embeddings, each block in turn, and the head.
#include <algorithm>
#include <mutex>
#include <tuple>
#include <utility>
#include <vector>

#include "kernels/draft/types.hpp"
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

/// Hands the drafter this state of the target, wherever it asks for it.
void record_taps(Recording& recording, const Config& config, int state, family::Value value) {
  const std::vector<int>& taps = *config.taps;
  if (std::ranges::count(taps, state) == 0) return;
  if (state == family::kFinalState) value = record_norm(recording, recording.all_rows(), value, {config.final_norm});
  const auto tasks = [taps, state, width = value.width, output = *recording.role().taps,
                      rows = recording.step().sequences.slice(0, recording.step().rows)](const NodeOperands& on) {
    const Handed<float> input(on.inputs[0].data.as<float>(), on.inputs[0].link == Link::polled);
    const auto count = static_cast<int>(taps.size());
    std::vector<Task> copies;
    for (int i = 0; i < count; ++i) {
      if (taps[i] == state)
        copies.push_back(copy_columns_type()({input, rows, output, width, count * width, i * width}));
    }
    return copies;
  };
  recording.add({.inputs = {{.value = value.index, .can_poll = true}}, .outputs = {}, .tasks = tasks});
}

void keep_target(Recording& recording, int width) {
  const family::Value target = recording.new_value(recording.step().rows, width, DataType::fp32, recording.role().taps);
  recording.add({.inputs = {}, .outputs = {{target.index}}, .tasks = [](const auto&) { return std::vector<Task>(); }});
  recording.keep("target", target);
}

Dataflow record_with(const ModelState& model, const ForwardStep& step, const DraftingRole& role,
                     std::initializer_list<HeadOutputs> heads) {
  const Config& config = model.config;
  Recording recording(config.inventory, model.weights, step, config.info, config.architecture.norm_epsilon, role);
  family::StepBuilder builder(recording);
  family::Value hidden = recording.input();
  if (config.positions) hidden = record_positions(builder, *config.positions, hidden);
  if (role.taps && config.target_width > 0) keep_target(recording, config.target_width);
  const bool has_taps = role.taps && config.taps;
  const auto blocks = static_cast<int>(config.builds.size());
  for (int done = 0;; ++done) {
    const bool ends_layer = done * config.info.layers % blocks == 0;
    if (has_taps && ends_layer) record_taps(recording, config, done * config.info.layers / blocks, hidden);
    if (done == blocks) break;
    hidden = config.builds[done](builder, hidden);
    recording.check("What a block returns", hidden, config.info.hidden, DataType::fp32);
  }
  if (has_taps) record_taps(recording, config, family::kFinalState, hidden);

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

/// Those that a step of so many rows may have.
std::vector<DraftingRole> roles_of(const Config& config, int rows) {
  const DraftingRole tapped{Span<float>()};
  if (config.drafting && rows <= kMatchedRows) return {tapped, {.is_drafting = true}};
  if (config.drafting) return {tapped};
  if (!config.taps) return {{}};
  if (rows == kMatchedRows) return {{}, tapped, {.taps = tapped.taps, .matches_one_row = true}};
  return {{}, tapped};
}

}  // namespace

Dataflow record_step(const ModelState& model, const ForwardStep& step, const DraftingRole& role) {
  Dataflow flow = record_with(model, step, role, {head_outputs_of(step)});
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

Dataflow record_trial(const ModelState& model, int rows, const CacheFormat& format, const DraftingRole& role) {
  const NodeRows most_picked{.count = std::max(rows, kMaxRows), .are_picked = true};
  // A head for all rows and one for picked rows each have values that the other lacks.
  const HeadOutputs of_all{{.count = rows}, Span<void>(), std::nullopt};
  const HeadOutputs of_picked{most_picked, Span<void>(), Span<void>()};
  return record_with(model, {.rows = rows, .cache_format = format}, role, {of_all, of_picked});
}

TrialSizes trial_sizes(const ModelState& model, const CacheFormat& format) {
  return [&model, format](int rows) {
    MeasuredTrials& trials = *model.trials;
    const std::tuple key(rows, format.page_tokens, format.type);
    std::unique_lock lock(trials.mutex);
    if (const auto known = trials.sizes.find(key); known != trials.sizes.end()) return known->second;
    // A user's block may wait for another thread, as one in Python does.
    lock.unlock();
    StepSizes sizes;
    for (const DraftingRole& role : roles_of(model.config, rows)) {
      cover(sizes, measure_step(record_trial(model, rows, format, role)));
    }
    lock.lock();
    return trials.sizes.try_emplace(key, std::move(sizes)).first->second;
  };
}

}  // namespace everkernel::detail
