#include "runtime/decode/runner/step_programs.hpp"

#include <everkernel/sampling.hpp>

#include <algorithm>
#include <utility>

#include "kernels/step/types.hpp"
#include "runtime/decode/runner/users_tasks.hpp"
#include "runtime/model/drafting.hpp"

namespace everkernel::detail {
namespace {

class ProgramBuilder {
 public:
  ProgramBuilder(const Model& model, const DecoderOptions& options, const Sizes& sizes, const StepMemory& memory,
                 std::optional<Span<float>> taps)
      : model_(model),
        options_(options),
        sizes_(sizes),
        memory_(memory),
        taps_(taps),
        users_tasks_("before_sampling", options.before_sampling) {}

  StepProgram build(Graph& graph, const StepShape& shape) {
    StepProgram step{shape};
    if (!shape.matched)
      step.begin = graph.add(begin_step_type(), memory_.begin_arguments(shape.rows, shape.logit_rows));
    if (shape.rows > 0) add_model(graph, shape);
    if (shape.logit_rows == 0) return step;
    if (shape.rows > 0) {
      users_tasks_.add_to(graph, {Span(descriptor().logits, shape.logit_rows),
                                  rows_of(memory_.logits, sizes_.logit_rows, 0, shape.logit_rows),
                                  rows_of(memory_.final_hidden, sizes_.logit_rows, 0, shape.logit_rows)});
    }

    step.sampling = sampling_arguments({.rows = shape.logit_rows,
                                        .vocabulary = model_.info().vocabulary,
                                        .logits = memory_.logits,
                                        .requests = Span(descriptor().sampling, shape.logit_rows),
                                        .results = memory_.sampled,
                                        .scratch = memory_.sampling_scratch,
                                        .counts = memory_.counts,
                                        .bias = memory_.bias,
                                        .masks = memory_.masks});
    // Each submit names its plan's part. A Change that stays within the compiled view is quick to check.
    step.sampling.results_copy = memory_.host_results;
    step.sampler = graph.add(sampling_type(), step.sampling);
    return step;
  }

 private:
  /// In device memory: good for addresses only.
  [[nodiscard]] StepDescriptor& descriptor() const { return *memory_.descriptor.data(); }

  void add_model(Graph& graph, const StepShape& shape) const {
    const Span<float> hidden = rows_of(memory_.hidden, memory_.rows.size(), 0, shape.rows);
    const Span<std::int32_t> sampled(&memory_.sampled.data()->token, 1);
    const Span<std::int32_t> tokens = shape.continues ? sampled : memory_.tokens.slice(0, shape.rows);
    model_.embed(graph, tokens, hidden);

    ForwardStep step{.rows = shape.rows,
                     .hidden = hidden,
                     .sequences = memory_.rows.slice(0, shape.rows),
                     .page_table = memory_.page_table(0),
                     .cache = memory_.caches.front(),
                     .workspace = memory_.workspace,
                     .logits = rows_of(memory_.logits, sizes_.logit_rows, 0, shape.logit_rows),
                     .final_hidden = rows_of(memory_.final_hidden, sizes_.logit_rows, 0, shape.logit_rows),
                     .cache_format = options_.cache_format,
                     .separate_rows = shape.separate,
                     .discards_hidden = shape.logit_rows == 0,
                     .tokens = tokens};
    if (shape.rows > 1) step.live_rows = Span(&descriptor().live_rows, 1);
    if (memory_.caches.size() > 1) {
      step.window_cache = memory_.caches.back();
      step.window_page_table = memory_.page_table(1);
    }
    if (!memory_.states.empty()) {
      step.states = memory_.states;
      step.state_rows = memory_.state_rows.slice(0, shape.rows);
    }
    if (shape.logit_rows > 0 && shape.logit_rows < shape.rows) {
      step.logit_rows = Span(descriptor().source_rows, shape.logit_rows);
      step.live_logit_rows = Span(&descriptor().live_logit_rows, 1);
    }
    DraftingRole role{.matches_one_row = shape.matched};
    if (taps_) role.taps = rows_of(*taps_, memory_.rows.size(), 0, shape.rows);
    add_forward(model_, graph, step, role);
  }

  const Model& model_;
  const DecoderOptions& options_;
  const Sizes& sizes_;
  const StepMemory& memory_;
  std::optional<Span<float>> taps_;
  UsersTasks users_tasks_;
};

}  // namespace

StepPrograms::StepPrograms(const Model& model, const DecoderOptions& options, const Sizes& sizes,
                           const StepMemory& memory, std::optional<Span<float>> taps, ProgramBatch& batch) {
  ProgramBuilder builder(model, options, sizes, memory, taps);
  const std::vector<StepShape> shapes = step_shapes(sizes);
  steps_.reserve(shapes.size());  // The batch keeps the Programs' addresses.
  for (const StepShape& shape : shapes) {
    Graph graph;
    Program& program = steps_.emplace_back(builder.build(graph, shape)).program;
    batch.add(std::move(graph), program);
  }
  Graph transfer;
  transfer_task_ = transfer.add(transfer_type(), {});
  batch.add(std::move(transfer), transfer_);
  batch.compile(model.runtime());
}

const StepProgram& StepPrograms::find(const StepShape& step) const {
  return *std::ranges::find_if(steps_, [&](const StepProgram& each) {
    return each.shape.rows >= step.rows && each.shape.logit_rows >= step.logit_rows &&
           (step.continues || !each.shape.continues) && (step.separate || !each.shape.separate) &&
           step.matched == each.shape.matched;
  });
}

}  // namespace everkernel::detail
