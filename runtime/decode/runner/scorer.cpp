#include "runtime/decode/runner/scorer.hpp"

#include <everkernel/sampling.hpp>

#include <algorithm>

#include "runtime/decode/runner/step_shapes.hpp"
#include "runtime/decode/sequence.hpp"
#include "runtime/model/head.hpp"

namespace everkernel::detail {
namespace {

/// The most rows that any step gathers for its head.
int scoring_batch(const Sizes& sizes) {
  int most = 0;
  for (const StepShape& shape : step_shapes(sizes)) {
    if (shape.logit_rows < shape.rows) most = std::max(most, shape.logit_rows);
  }
  return most;
}

}  // namespace

Scorer::Scorer(const Model& model, const DecoderOptions& options, const Sizes& sizes, const StepMemory& memory) {
  Runtime runtime = model.runtime();
  const int batch = scoring_batch(sizes);
  gathered_requests_.reserve(batch);
  gathered_rows_.reserve(batch);
  requests_ = runtime.allocate<SamplingRow>(batch);
  rows_ = runtime.allocate<std::int32_t>(batch);
  results_ = runtime.allocate<SamplingResult>(batch);
  live_rows_ = runtime.allocate<std::int32_t>(1);
  host_results_ = runtime.allocate<SamplingResult>(std::size_t{kMaxPlans} * sizes.scored_rows(), Memory::host);

  Graph graph;
  const Span<float> logits = rows_of(memory.logits, sizes.logit_rows, 0, batch);
  add_head(model, graph,
           {.rows = sizes.chunk_rows,
            .hidden = memory.hidden,
            .workspace = memory.workspace,
            .logits = logits,
            .cache_format = options.cache_format,
            .logit_rows = rows_,
            .live_logit_rows = live_rows_});
  sampling_ = sampling_arguments({.rows = batch,
                                  .vocabulary = model.info().vocabulary,
                                  .logits = logits,
                                  .requests = requests_,
                                  .results = results_,
                                  .scratch = memory.sampling_scratch});
  sampling_.results_copy = host_results_;
  sampler_ = graph.add(sampling_type(), sampling_);
  program_ = runtime.compile(graph);
}

void Scorer::submit(const StepPlan& plan, Uploader& uploader, std::span<RangeResult> results) {
  const Span<SamplingResult> all = rows_of(host_results_, kMaxPlans, plan.index);
  gathered_requests_.clear();
  gathered_rows_.clear();
  std::size_t count = 0;
  const auto flush = [&] { submit_batch(uploader, all.slice(count - gathered_rows_.size(), gathered_rows_.size())); };

  int first_row = 0;
  for (std::size_t i = 0; i < plan.ranges.size(); ++i) {
    const RowRange& range = plan.ranges[i];
    results[i].scores = std::span(all.data() + count, range.scored_rows);
    for (int position = range.first_scored; position < range.first_scored + range.scored_rows; ++position) {
      const std::int32_t id = range.sequence->items.ids()[position + 1];
      gathered_requests_.push_back({.forced_token = id,
                                    .top_count = range.sequence->options.sampling.top_count,
                                    .log_probability = true,
                                    .skip = id < 0});
      gathered_rows_.push_back(first_row + position - range.position);
      ++count;
      if (gathered_rows_.size() == rows_.size()) flush();
    }
    first_row += range.rows;
  }
  if (!gathered_rows_.empty()) flush();
}

void Scorer::submit_batch(Uploader& uploader, Span<SamplingResult> results) {
  SamplingArguments sampling = sampling_;
  sampling.rows = static_cast<std::int32_t>(results.size());
  sampling.results_copy = results;
  uploader.upload(requests_, gathered_requests_);
  uploader.upload(rows_, gathered_rows_);
  uploader.upload(live_rows_, {&sampling.rows, 1});
  const Change change(*sampler_, sampling);
  uploader.submit(program_, {&change, 1});
  gathered_requests_.clear();
  gathered_rows_.clear();
}

}  // namespace everkernel::detail
