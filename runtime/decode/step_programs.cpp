#include "runtime/decode/step_programs.hpp"

#include <everkernel/sampling.hpp>

#include <algorithm>
#include <map>

#include "kernels/step/types.hpp"
#include "runtime/graph/private.hpp"

namespace everkernel::detail {
namespace {

constexpr int kFewChoices = 8;

/// Steps of more than kMaxChoices rows share their task variants, so a width costs no time in the compiler.
std::vector<StepShape> shapes_up_to(int widest) {
  std::vector<StepShape> shapes{{0, kMaxChoices}, {1, 1, true}, {1, 1}, {kFewChoices, kFewChoices}};
  for (int rows = kMaxChoices; shapes.back().rows < widest; rows *= 4) {
    for (const int choices : {0, kFewChoices, kMaxChoices}) shapes.push_back({std::min(rows, widest), choices});
  }
  return shapes;
}

void append(Graph& graph, const Graph& more) {
  if (!Private::state(more)) return;
  std::vector<TaskId> added;
  for (const GraphState::Node& node : Private::state(more)->nodes) {
    const TaskId task = added.emplace_back(graph.add(node.task));
    for (const std::uint32_t earlier : node.after) task.after(added[earlier]);
  }
}

class StepBuilder {
 public:
  StepBuilder(const Model& model, const DecoderOptions& options, const StepMemory& memory)
      : model_(model), options_(options), memory_(memory) {}

  StepProgram build(Graph& graph, const StepShape& shape) {
    StepProgram step{shape, graph.add(begin_step_type(), memory_.begin_arguments(shape.rows))};
    if (shape.rows > 0) add_model(graph, shape);
    if (shape.choices == 0) return step;
    if (shape.rows > 0 && options_.before_sampling) append(graph, users_tasks(shape.choices));

    step.sampling = sampling_arguments({.rows = shape.choices,
                                        .vocabulary = model_.info().vocabulary,
                                        .logits = memory_.logits,
                                        .requests = Span(descriptor().sampling, kMaxChoices),
                                        .results = memory_.sampled,
                                        .scratch = memory_.sampling_scratch,
                                        .counts = memory_.counts,
                                        .bias = memory_.bias,
                                        .masks = memory_.masks});
    // Each submit names its flight's part. A Change that stays within the compiled view is quick to check.
    step.sampling.results_copy = memory_.host_results;
    step.sampler = graph.add(sampling_type(), step.sampling);
    return step;
  }

 private:
  /// In device memory: good for addresses only.
  [[nodiscard]] StepDescriptor& descriptor() const { return *memory_.descriptor.data(); }

  void add_model(Graph& graph, const StepShape& shape) const {
    const Span<float> hidden = rows_of(memory_.hidden, memory_.rows.size(), 0, shape.rows);
    const Span<std::int32_t> drawn(&memory_.sampled.data()->token, 1);
    model_.embed(graph, shape.continues ? drawn : memory_.tokens.slice(0, shape.rows), hidden);

    ForwardStep step{.rows = shape.rows,
                     .hidden = hidden,
                     .sequences = memory_.rows.slice(0, shape.rows),
                     .page_table = memory_.page_table(0),
                     .cache = memory_.caches.front(),
                     .workspace = memory_.workspace,
                     .logits = rows_of(memory_.logits, kMaxChoices, 0, shape.choices),
                     .final_hidden = rows_of(memory_.final_hidden, kMaxChoices, 0, shape.choices),
                     .cache_format = options_.cache_format};
    if (shape.rows > 1) step.live_rows = Span(&descriptor().live_rows, 1);
    if (memory_.caches.size() > 1) {
      step.window_cache = memory_.caches.back();
      step.window_page_table = memory_.page_table(1);
    }
    if (shape.choices > 0 && shape.choices < shape.rows) {
      step.logit_rows = Span(descriptor().choosing_rows, shape.choices);
      step.live_logit_rows = Span(&descriptor().live_choices, 1);
    }
    model_.forward(graph, step);
  }

  /// The user is asked once for each number of choices, however many Programs have it.
  const Graph& users_tasks(int choices) {
    const auto [entry, is_new] = users_tasks_.try_emplace(choices);
    if (is_new) {
      options_.before_sampling(entry->second,
                               {Span(descriptor().logits, choices), rows_of(memory_.logits, kMaxChoices, 0, choices),
                                rows_of(memory_.final_hidden, kMaxChoices, 0, choices)});
    }
    return entry->second;
  }

  const Model& model_;
  const DecoderOptions& options_;
  const StepMemory& memory_;
  std::map<int, Graph> users_tasks_;
};

}  // namespace

StepPrograms::StepPrograms(const Model& model, const DecoderOptions& options, const Sizes& sizes,
                           const StepMemory& memory) {
  StepBuilder builder(model, options, memory);
  std::vector<Graph> graphs;
  for (const StepShape& shape : shapes_up_to(sizes.chunk_rows)) {
    steps_.push_back(builder.build(graphs.emplace_back(), shape));
  }
  transfer_task_ = graphs.emplace_back().add(transfer_type(), {});

  const std::vector<Program> programs = model.runtime().compile(graphs);
  for (std::size_t i = 0; i < steps_.size(); ++i) steps_[i].program = programs[i];
  transfer_ = programs.back();
}

const StepProgram& StepPrograms::find(const StepShape& step) const {
  return *std::ranges::find_if(steps_, [&](const StepProgram& each) {
    return each.shape.rows >= step.rows && each.shape.choices >= step.choices &&
           (step.continues || !each.shape.continues);
  });
}

}  // namespace everkernel::detail
