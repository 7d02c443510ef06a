// One step of a model, as tasks.
#include <everkernel/attention.hpp>

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "kernels/built_in.hpp"
#include "kernels/embedding/embedding.hpp"
#include "kernels/norm/norm.hpp"
#include "runtime/model/arena.hpp"
#include "runtime/model/state.hpp"

namespace everkernel {
namespace detail {
namespace {

AttentionShape attention_shape(const ModelInfo& info) { return {info.heads, info.kv_heads, info.head_dim, info.type}; }

// What the tasks of a layer hand each other.
struct Workspace {
  Span<void> attention_scratch;
  Span<float> qkv;
  Span<void> attended;
  Span<void> gated;
  std::size_t bytes;
};

Workspace divide_workspace(const ModelInfo& info, int rows, Span<void> memory) {
  // Attention keeps state in its scratch, so that has one place and size for all row counts.
  std::size_t scratch_bytes = 0;
  for (int any_rows = 1; any_rows <= kMaxRows; ++any_rows) {
    scratch_bytes = std::max(scratch_bytes, attention_scratch_bytes(attention_shape(info), any_rows));
  }
  Arena arena(memory);
  const auto count = static_cast<std::size_t>(rows);
  return {.attention_scratch = arena.take(scratch_bytes),
          .qkv = arena.take<float>(count * (info.heads + 2 * info.kv_heads) * info.head_dim),
          .attended = arena.take(count * info.heads * info.head_dim * size_of(info.type)),
          .gated = arena.take(count * info.ffn * size_of(info.type)),
          .bytes = arena.used()};
}

void check_step(const Model& model, const ForwardStep& step) {
  const ModelInfo& info = model.info();
  require_range("ForwardStep::rows", step.rows, 1, kMaxRows);
  const std::size_t column_bytes = step.rows * sizeof(float);
  require_bytes("ForwardStep::hidden", step.hidden, column_bytes * info.hidden, 8);
  require_bytes("ForwardStep::sequences", step.sequences, step.rows * sizeof(AttentionRow), alignof(AttentionRow));
  require_bytes("ForwardStep::page_table", step.page_table, sizeof(std::int32_t), alignof(std::int32_t));
  require_bytes("ForwardStep::cache", step.cache, model.cache_bytes(1), 16);
  require_bytes("ForwardStep::workspace", step.workspace, model.workspace_bytes(step.rows), 16);
  if (!step.logits.empty()) require_bytes("ForwardStep::logits", step.logits, column_bytes * info.vocabulary, 8);
  if (!step.final_hidden.empty()) {
    require_bytes("ForwardStep::final_hidden", step.final_hidden, column_bytes * info.hidden, alignof(float));
  }
  if (step.cache.bytes() % model.cache_bytes(1) != 0) {
    throw InvalidArgument(fmt::format("ForwardStep::cache has {} bytes, which is no whole number of pages of {} bytes.",
                                      step.cache.bytes(), model.cache_bytes(1)));
  }
}

std::vector<Task> step_tasks(const Config& config, const Weights& weights, const ForwardStep& step) {
  const ModelInfo& info = config.info;
  const auto rows = static_cast<std::size_t>(step.rows);
  const Workspace work = divide_workspace(info, step.rows, step.workspace);
  const Span<float> hidden = step.hidden.slice(0, rows * info.hidden);
  const std::size_t layer_cache_bytes = step.cache.bytes() / info.layers;

  std::vector<Task> tasks;
  const auto multiply = [&](const Linear& linear, const Numbers<const void>& input, const Numbers<void>& output,
                            Span<const float> residual = {}) {
    tasks.push_back(gemm({.weights = linear.matrix,
                          .rows = step.rows,
                          .input = input,
                          .output = output,
                          .norm = linear.norm,
                          .norm_epsilon = config.norm_epsilon,
                          .bias = linear.bias,
                          .residual = residual,
                          .live_rows = step.live_rows,
                          .constant_weights = true}));
  };
  const auto attend = [&](std::size_t layer) {
    const std::vector<Task> parts =
        attention({.shape = attention_shape(info),
                   .rows = step.rows,
                   .qkv = work.qkv,
                   .sequences = step.sequences.slice(0, rows),
                   .page_table = step.page_table,
                   .cache = step.cache.slice(layer * layer_cache_bytes, layer_cache_bytes),
                   .output = work.attended,
                   .scratch = work.attention_scratch,
                   .rope_frequencies = weights.rope_frequencies,
                   .scale = static_cast<float>(config.rope.gain * config.rope.gain / std::sqrt(info.head_dim))});
    tasks.insert(tasks.end(), parts.begin(), parts.end());
  };

  for (std::size_t index = 0; index < weights.layers.size(); ++index) {
    const Layer& layer = weights.layers[index];
    multiply(layer.qkv, hidden, work.qkv);
    attend(index);
    multiply(layer.output, {work.attended, info.type}, hidden, hidden);
    multiply(layer.gate_up, hidden, {work.gated, info.type});
    multiply(layer.down, {work.gated, info.type}, hidden, hidden);
  }
  if (!step.logits.empty()) multiply(weights.head, hidden, step.logits.slice(0, rows * info.vocabulary));
  if (!step.final_hidden.empty()) {
    tasks.push_back(rms_norm({.rows = step.rows,
                              .input = hidden,
                              .gains = weights.head.norm,
                              .output = step.final_hidden,
                              .epsilon = config.norm_epsilon,
                              .live_rows = step.live_rows}));
  }
  return tasks;
}

}  // namespace
}  // namespace detail

std::size_t Model::cache_bytes(std::size_t pages) const {
  const std::size_t each = page_bytes(detail::attention_shape(info())) * info().layers;
  if (pages > std::numeric_limits<std::size_t>::max() / each) {
    throw InvalidArgument(fmt::format("A cache of {} pages of {} bytes is too large for any device.", pages, each));
  }
  return pages * each;
}

std::size_t Model::workspace_bytes(int rows) const {
  detail::require_range("The number of rows", rows, 1, kMaxRows);
  return detail::divide_workspace(info(), rows, {}).bytes;
}

void Model::embed(Graph& graph, Span<const std::int32_t> tokens, Span<float> hidden) const {
  graph.add(detail::embedding(state_->weights.embeddings, tokens, hidden));
}

void Model::forward(Graph& graph, const ForwardStep& step) const {
  detail::check_step(*this, step);
  // All tasks are made before any is added, so that a refusal leaves the Graph as it was.
  for (Task& task : detail::step_tasks(state_->config, state_->weights, step)) graph.add(std::move(task));
}

}  // namespace everkernel
