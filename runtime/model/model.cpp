// Model, and the checks of what its caller gives.
#include <everkernel/model.hpp>

#include <fmt/core.h>

#include <algorithm>
#include <limits>

#include "kernels/built_in.hpp"
#include "kernels/embedding/embedding.hpp"
#include "runtime/graph/private.hpp"
#include "runtime/model/drafters/drafters.hpp"
#include "runtime/model/drafting.hpp"
#include "runtime/model/formats.hpp"
#include "runtime/model/head.hpp"
#include "runtime/model/source.hpp"
#include "runtime/model/state.hpp"
#include "runtime/model/step_reads.hpp"
#include "runtime/step/recording.hpp"

namespace everkernel {
namespace detail {
namespace {

void check_cache(std::string_view what, Span<void> cache, std::size_t page_bytes) {
  if (page_bytes == 0) return;
  require_bytes(what, cache, page_bytes, 16);
  if (cache.bytes() % page_bytes != 0) {
    throw InvalidArgument(fmt::format("{} has {} bytes, which is no whole number of pages of {} bytes.", what,
                                      cache.bytes(), page_bytes));
  }
}

void check_caches(const Model& model, const ForwardStep& step) {
  const bool split = !step.window_cache.empty();
  const std::size_t page = model.cache_bytes(1, step.cache_format, split ? CacheLayers::global : CacheLayers::all);
  if (page > 0) require_bytes("ForwardStep::page_table", step.page_table, sizeof(std::int32_t), alignof(std::int32_t));
  check_cache("ForwardStep::cache", step.cache, page);
  if (!split) return;
  require_bytes("ForwardStep::window_page_table", step.window_page_table, sizeof(std::int32_t), alignof(std::int32_t));
  check_cache("ForwardStep::window_cache", step.window_cache,
              model.cache_bytes(1, step.cache_format, CacheLayers::windowed));
  require_apart("ForwardStep::cache", step.cache, "ForwardStep::window_cache", step.window_cache);
}

void check_states(const ModelInfo& info, const ForwardStep& step) {
  if (info.state_bytes == 0) return;
  require_bytes("ForwardStep::states", step.states, info.state_bytes, 16);
  if (step.states.bytes() % info.state_bytes != 0) {
    throw InvalidArgument(
        fmt::format("ForwardStep::states has {} bytes, which is no whole number of states of {} bytes.",
                    step.states.bytes(), info.state_bytes));
  }
  require_bytes("ForwardStep::state_rows", step.state_rows, step.rows * sizeof(StateRow), alignof(StateRow));
}

void check_step(const Model& model, const ForwardStep& step) {
  const ModelInfo& info = model.info();
  require_range("ForwardStep::rows", step.rows, 1, ForwardStep::kMostRows);
  require_bytes("ForwardStep::hidden", step.hidden, step.rows * sizeof(float) * info.hidden, 8);
  require_bytes("ForwardStep::sequences", step.sequences, step.rows * sizeof(AttentionRow), alignof(AttentionRow));
  check_caches(model, step);
  check_states(info, step);
  require_bytes("ForwardStep::workspace", step.workspace, model.workspace_bytes(step.rows, step.cache_format), 16);

  require_range("The size of ForwardStep::logit_rows", static_cast<std::int64_t>(step.logit_rows.size()), 0,
                std::max(step.rows, kMaxRows));
  if (step.logit_rows.empty() && !step.live_logit_rows.empty()) {
    throw InvalidArgument("ForwardStep::live_logit_rows needs ForwardStep::logit_rows.");
  }
  const std::size_t column_bytes = (step.logit_rows.empty() ? step.rows : step.logit_rows.size()) * sizeof(float);
  if (!step.logits.empty()) require_bytes("ForwardStep::logits", step.logits, column_bytes * info.vocabulary, 8);
  if (!step.final_hidden.empty()) {
    require_bytes("ForwardStep::final_hidden", step.final_hidden, column_bytes * info.hidden, alignof(float));
  }
}

void add_flow(const ModelState& model, const Dataflow& flow, const ForwardStep& step, Graph& graph) {
  const Workspace work = divide_workspace(trial_sizes(model, step.cache_format), flow, step.rows, step.workspace);
  // All tasks are made before any is added, so that a refusal leaves the Graph as it was.
  std::vector<Task> tasks = lower_step(flow, allocate_values(flow, work.values), work.scratches);
  for (Task& task : tasks) graph.add(std::move(task));
}

}  // namespace

void add_head(const Model& model, Graph& graph, const ForwardStep& step) {
  const ModelState& state = *Private::state(model);
  add_flow(state, record_head_step(state, step), step, graph);
}

void add_forward(const Model& model, Graph& graph, const ForwardStep& step, const DraftingRole& role) {
  const ModelState& state = *Private::state(model);
  check_step(model, step);
  add_flow(state, record_step(state, step, role), step, graph);
}

}  // namespace detail

Model Model::load(const Runtime& runtime, const std::string& source, const LoadOptions& options) {
  detail::ModelSource opened = detail::open_source(source, options);
  if (options.compress == Compression::automatic) {
    detail::spare_small_layers(opened.config, runtime.device());
    if (opened.drafter) detail::spare_small_layers(opened.drafter->config, runtime.device());
  }
  return Model(detail::load_model(runtime, opened, options));
}

ModelInfo Model::inspect(const std::string& source, const LoadOptions& options) {
  return detail::open_source(source, options).config.info;
}

std::vector<std::string> Model::presets() { return detail::preset_names(); }

std::vector<std::string> Model::drafter_presets() { return detail::drafter_preset_names(); }

std::vector<std::string> Model::settings_files() {
  return {"config.json",       "generation_config.json",   "adapter_config.json",  "quantize_config.json",
          "quant_config.json", "quantization_config.json", "hf_quant_config.json", "model.safetensors.index.json"};
}

CheckpointFiles Model::check_files(const std::string& folder, const std::optional<std::vector<std::string>>& listing,
                                   const LoadOptions& options) {
  return detail::check_checkpoint_files(folder, listing, options);
}

const ModelInfo& Model::info() const { return state_->config.info; }

Runtime Model::runtime() const { return state_->runtime; }

std::size_t Model::cache_bytes(std::size_t pages, const CacheFormat& format, CacheLayers layers) const {
  std::size_t each = 0;
  for (const family::PagedKv& kv : state_->config.inventory.pages) {
    const std::size_t bytes = page_bytes(detail::attention_shape(kv, kv.kv_heads, info().type, format));
    if (layers == CacheLayers::all || (kv.window > 0) == (layers == CacheLayers::windowed)) each += bytes;
  }
  if (each > 0 && pages > std::numeric_limits<std::size_t>::max() / each) {
    throw InvalidArgument(fmt::format("A cache of {} pages of {} bytes is too large for any device.", pages, each));
  }
  return pages * each;
}

std::size_t Model::workspace_bytes(int rows, const CacheFormat& format) const {
  detail::require_range("The number of rows", rows, 1, ForwardStep::kMostRows);
  return detail::workspace_bytes(detail::trial_sizes(*state_, format), rows);
}

ExpertReads Model::expert_reads(int rows) const {
  detail::require_range("The number of rows", rows, 1, ForwardStep::kMostRows);
  return detail::read_tallies(*state_, rows);
}

void Model::embed(Graph& graph, Span<const std::int32_t> tokens, Span<float> hidden) const {
  const detail::Config& config = state_->config;
  const PackedMatrix& table = state_->weights.matrices[config.embeddings.index].members.front();
  graph.add(detail::embedding(table, tokens, hidden, config.architecture.embedding_scale));
}

void Model::forward(Graph& graph, const ForwardStep& step) const { detail::add_forward(*this, graph, step, {}); }

}  // namespace everkernel
