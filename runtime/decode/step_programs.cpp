#include "runtime/decode/step_programs.hpp"

#include <everkernel/sampling.hpp>

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "kernels/step/types.hpp"
#include "runtime/decode/flight.hpp"

namespace everkernel::detail {
namespace {

constexpr std::array kBuckets{1, 8, kStepRows};
constexpr std::size_t kDefaultCacheTokens = 16384;
constexpr std::size_t kMaxCacheTokens = std::size_t{1} << 30;

static_assert(kStepRows == Decoder::kMaxRunning);

std::size_t pages_for(std::size_t tokens) { return (tokens + kPageTokens - 1) / kPageTokens; }

std::size_t pool_pages(const Model& model, std::size_t cache_tokens) {
  if (cache_tokens > kMaxCacheTokens) {
    throw InvalidArgument(fmt::format("cache_tokens is {}, but must be at most {}.", cache_tokens, kMaxCacheTokens));
  }
  if (cache_tokens > 0) return pages_for(cache_tokens);
  const std::size_t affordable = model.runtime().device().memory_bytes / 16 / model.cache_bytes(1);
  return std::clamp<std::size_t>(affordable, 1, pages_for(kDefaultCacheTokens));
}

Buffer<std::byte> allocate_cache(const Model& model, std::size_t pages) {
  try {
    return model.runtime().allocate<std::byte>(model.cache_bytes(pages));
  } catch (const OutOfMemory& error) {
    throw OutOfMemory(fmt::format("A KV cache of {} tokens does not fit in memory; ask for fewer. {}",
                                  pages * kPageTokens, error.what()));
  }
}

std::size_t bucket_for(std::size_t rows) {
  return std::ranges::lower_bound(kBuckets, static_cast<int>(rows)) - kBuckets.begin();
}

/// Adds the parts of a step of `rows` rows to a Graph.
class StepBuilder {
 public:
  StepBuilder(Graph& graph, const Model& model, const StepMemory& memory, int rows)
      : graph_(graph),
        model_(model),
        memory_(memory),
        step_{.rows = rows,
              .begin = rows == 1 ? graph.add(begin_step_type<1>(), memory.begin_arguments<1>())
                                 : graph.add(begin_step_type<kStepRows>(), memory.begin_arguments<kStepRows>())} {}

  void add_model(bool with_logits) {
    const Span<float> hidden = first_rows(memory_.hidden);
    model_.embed(graph_, first_rows(descriptor().tokens), hidden);
    model_.forward(graph_, {.rows = step_.rows,
                            .hidden = hidden,
                            .sequences = first_rows(descriptor().sequences),
                            .page_table = memory_.page_table,
                            .cache = memory_.cache,
                            .workspace = memory_.workspace,
                            .live_rows = step_.rows == 1 ? Span<std::int32_t>() : Span(&descriptor().live_rows, 1),
                            .logits = with_logits ? first_rows(memory_.logits) : Span<float>(),
                            .final_hidden = with_logits ? first_rows(memory_.final_hidden) : Span<float>()});
  }

  [[nodiscard]] StepLogits logits() const {
    return {first_rows(descriptor().logits), first_rows(memory_.logits), first_rows(memory_.final_hidden)};
  }

  void add_sampler() {
    const Sampling sampling{.rows = step_.rows,
                            .vocabulary = model_.info().vocabulary,
                            .logits = first_rows(memory_.logits),
                            .requests = first_rows(descriptor().sampling),
                            .results = first_rows(memory_.sampled),
                            .scratch = memory_.sampling_scratch,
                            .counts = memory_.counts,
                            .bias = memory_.bias,
                            .masks = memory_.masks,
                            .results_copy = memory_.host_results.slice(0, step_.rows)};
    step_.sampler = graph_.add(sample(sampling));
    step_.sampling = sampling_arguments(sampling);
  }

  [[nodiscard]] const StepProgram& step() const { return step_; }

 private:
  /// In device memory: good for addresses only.
  [[nodiscard]] StepDescriptor& descriptor() const { return *memory_.descriptor.data(); }

  template <class T>
  [[nodiscard]] Span<T> first_rows(const Span<T>& table) const {
    return table.slice(0, table.size() / kStepRows * step_.rows);
  }

  template <class T>
  [[nodiscard]] Span<T> first_rows(T (&table)[kStepRows]) const {
    return {table, static_cast<std::size_t>(step_.rows)};
  }

  Graph& graph_;
  const Model& model_;
  const StepMemory& memory_;
  StepProgram step_;
};

}  // namespace

StepMemory::StepMemory(const Model& model, const DecoderOptions& options)
    : pages(pool_pages(model, options.cache_tokens)),
      pages_per_slot(std::min(pages, pages_for(model.info().context))),
      cache(allocate_cache(model, pages)) {
  Runtime runtime = model.runtime();
  const ModelInfo& info = model.info();
  const std::size_t rows = kStepRows;
  const auto words = [&](std::size_t bytes) { return runtime.allocate<std::uint32_t>((bytes + 3) / 4); };
  workspace = words(model.workspace_bytes(kStepRows));
  sampling_scratch = words(sampling_scratch_bytes());
  descriptor = runtime.allocate<StepDescriptor>(1);
  page_table = runtime.allocate<std::int32_t>(rows * pages_per_slot);
  hidden = runtime.allocate<float>(rows * info.hidden);
  if (options.final_hidden) final_hidden = runtime.allocate<float>(rows * info.hidden);
  logits = runtime.allocate<float>(rows * info.vocabulary);
  counts = runtime.allocate<std::uint32_t>(rows * info.vocabulary);
  bias = runtime.allocate<float>(rows * info.vocabulary);
  masks = runtime.allocate<std::uint32_t>(rows * mask_words(info.vocabulary));
  sampled = runtime.allocate<SamplingResult>(rows);
  host_results = runtime.allocate<SamplingResult>(kMaxFlights * rows, Memory::host);
}

StepPrograms::StepPrograms(const Model& model, const DecoderOptions& options, const StepMemory& memory) {
  std::vector<Graph> graphs;
  for (const int rows : kBuckets) {
    StepBuilder whole(graphs.emplace_back(), model, memory, rows);
    whole.add_model(true);
    if (options.before_sampling) options.before_sampling(graphs.back(), whole.logits());
    whole.add_sampler();
    steps_.push_back(whole.step());
  }
  for (const int rows : kBuckets) {
    StepBuilder draw(graphs.emplace_back(), model, memory, rows);
    draw.add_sampler();
    steps_.push_back(draw.step());
  }
  StepBuilder prompt(graphs.emplace_back(), model, memory, kStepRows);
  prompt.add_model(false);
  steps_.push_back(prompt.step());
  transfer_task_ = graphs.emplace_back().add(transfer_type(), {});

  const std::vector<Program> programs = model.runtime().compile(graphs);
  for (std::size_t i = 0; i < steps_.size(); ++i) steps_[i].program = programs[i];
  transfer_ = programs.back();
}

const StepProgram& StepPrograms::forward(std::size_t rows, bool needs_logits) const {
  const StepProgram& whole = steps_[bucket_for(rows)];
  return !needs_logits && whole.rows == kStepRows ? steps_.back() : whole;
}

const StepProgram& StepPrograms::draw(std::size_t rows) const { return steps_[kBuckets.size() + bucket_for(rows)]; }

}  // namespace everkernel::detail
