#include "runtime/decode/runner/drafter_programs.hpp"

#include <everkernel/sampling.hpp>

#include <algorithm>
#include <utility>

#include "kernels/draft/types.hpp"
#include "kernels/step/types.hpp"
#include "runtime/decode/runner/step_shapes.hpp"
#include "runtime/decode/runner/users_tasks.hpp"
#include "runtime/model/drafting.hpp"

namespace everkernel::detail {
namespace {

/// Adds the parts that passes are made of.
class PassBuilder {
 public:
  PassBuilder(const Model& model, const DecoderOptions& options, const StepMemory& step, const DrafterMemory& own)
      : model_(model),
        options_(options),
        step_(step),
        own_(own),
        config_(config_of(own.drafter)),
        users_tasks_("before_drafting", options.before_drafting) {}

  [[nodiscard]] bool drafts_blocks() const { return config_.drafting->mask_token.has_value(); }
  [[nodiscard]] bool has_markov_head() const { return config_.drafting->markov.rank > 0; }

  PassProgram<BeginPassArguments> begin(Graph& graph, int rows) const {
    const bool has_table = !config_.architecture.embeddings.empty() && !has_markov_head();
    const BeginPassArguments arguments{.step = step_.descriptor,
                                       .step_tokens = step_.tokens,
                                       .step_rows = step_.rows,
                                       .step_state_rows = step_.state_rows,
                                       .pass = own_.pass,
                                       .tokens = own_.tokens.slice(0, rows),
                                       .rows = own_.rows.slice(0, rows),
                                       .state_rows = own_.state_rows.slice(0, rows),
                                       .lag = config_.drafting->lags ? 1 : 0,
                                       .vocabulary = (has_table ? config_.info : model_.info()).vocabulary};
    return {rows, graph.add(begin_pass_type(), arguments), arguments};
  }

  void add_blocks(Graph& graph, int rows, bool drafts) const {
    const Span<float> hidden = rows_of(own_.hidden, own_.rows.size(), 0, rows);
    add_drafter_embedding(model_, graph, own_.tokens.slice(0, rows), hidden);
    ForwardStep pass{.rows = rows,
                     .hidden = hidden,
                     .sequences = own_.rows.slice(0, rows),
                     .page_table = step_.page_table(0),
                     .cache = own_.cache,
                     .workspace = own_.workspace,
                     .cache_format = options_.cache_format,
                     .states = own_.states,
                     .state_rows = own_.state_rows.slice(0, rows),
                     .discards_hidden = true,
                     .tokens = own_.tokens.slice(0, rows)};
    if (rows > 1) pass.live_rows = Span(&descriptor().live_rows, 1);
    if (drafts) pass.logits = first_rows(own_.head_logits, rows);
    DraftingRole role{.is_drafting = drafts};
    if (!drafts) role.taps = rows_of(own_.taps, own_.rows.size(), 0, rows);
    add_forward(own_.drafter, graph, pass, role);
  }

  void add_markov_head(Graph& graph, int rows) const {
    add_markov_bias(own_.drafter, graph, own_.tokens.slice(0, rows), first_rows(own_.markov_ranks, rows),
                    first_rows(own_.markov_bias, rows));
  }

  /// From the head's logits to the step's tokens.
  void add_choice(Graph& graph, int rows) {
    const int vocabulary = model_.info().vocabulary;
    const Span<float> logits = first_rows(own_.logits.empty() ? own_.head_logits : own_.logits, rows);
    if (!own_.logits.empty()) {
      graph.add(spread_logits_type(), {own_.pass, own_.head_logits, own_.markov_bias, own_.token_places, logits,
                                       config_.info.vocabulary, vocabulary});
    }
    users_tasks_.add_to(graph, {Span(descriptor().logits, rows), logits, {}});
    graph.add(sample({.rows = rows,
                      .vocabulary = vocabulary,
                      .logits = logits,
                      .requests = Span(descriptor().sampling, rows),
                      .results = own_.sampled,
                      .scratch = step_.sampling_scratch,
                      .bias = step_.bias,
                      .masks = step_.masks}));
    graph.add(place_drafts_type(),
              {own_.pass, own_.sampled, step_.descriptor, step_.tokens, own_.drafts, own_.host_drafts});
  }

 private:
  /// In device memory: good for addresses only.
  [[nodiscard]] PassDescriptor& descriptor() const { return *own_.pass.data(); }

  static Span<float> first_rows(const Span<float>& table, int rows) { return rows_of(table, kMatchedRows, 0, rows); }

  const Model& model_;
  const DecoderOptions& options_;
  const StepMemory& step_;
  const DrafterMemory& own_;
  const Config& config_;
  UsersTasks users_tasks_;
};

}  // namespace

DrafterPrograms::DrafterPrograms(const Model& model, const DecoderOptions& options, const Sizes& sizes,
                                 const StepMemory& step, const DrafterMemory& own, ProgramBatch& batch) {
  PassBuilder builder(model, options, step, own);
  {
    Graph graph;
    begin_step = graph.add(begin_step_type(), step.begin_arguments(kMatchedRows, kMatchedRows));
    begin.arguments = {step.descriptor, step.tokens, step.rows, step.state_rows, step.sampled, own.drafts};
    begin.task = graph.add(accept_drafts_type(), begin.arguments);
    batch.add(std::move(graph), begin.program);
  }
  if (builder.drafts_blocks()) {
    Graph graph;
    block = builder.begin(graph, kMatchedRows);
    builder.add_blocks(graph, kMatchedRows, true);
    if (!builder.has_markov_head()) builder.add_choice(graph, kMatchedRows);
    batch.add(std::move(graph), block.program);
  }

  // The batch keeps the Programs' addresses.
  turns.reserve(2);
  follow.reserve(kStepWidths.size());
  catch_up.reserve(kStepWidths.size());
  for (const int rows : {1, kMatchedRows}) {
    if (builder.drafts_blocks() && !builder.has_markov_head()) break;
    Graph graph;
    Program& program = turns.emplace_back(builder.begin(graph, rows)).program;
    builder.drafts_blocks() ? builder.add_markov_head(graph, rows) : builder.add_blocks(graph, rows, true);
    builder.add_choice(graph, rows);
    batch.add(std::move(graph), program);
  }
  for (const int rows : step_widths(sizes)) {
    if (sizes.drafter->may_lag && rows != kMatchedRows) continue;
    Graph graph;
    Program& program = follow.emplace_back(builder.begin(graph, rows)).program;
    builder.add_blocks(graph, rows, false);
    batch.add(std::move(graph), program);
  }
  for (const int rows : {kMatchedRows, kMaxRows, sizes.catch_up_rows()}) {
    if (!sizes.drafter->may_lag) break;
    Graph graph;
    const BeginStepArguments arguments = step.begin_arguments(rows, 0);
    catch_up.push_back({rows, graph.add(begin_step_type(), arguments), arguments});
    builder.begin(graph, rows);
    builder.add_blocks(graph, rows, false);
    batch.add(std::move(graph), catch_up.back().program);
  }
}

}  // namespace everkernel::detail
