// Attention as a node. All that a step knows of its links is here.
#include <fmt/core.h>

#include "kernels/attention/attention_tasks.hpp"
#include "runtime/step/recording.hpp"

namespace everkernel::detail {
namespace {

/// `shape` lacks only the memory of its values.
std::vector<Task> attention_node_tasks(const Attention& shape, bool matches_one_row, const NodeOperands& on) {
  const NodeOperand& qkv = on.inputs.front();
  const NodeOperand output = on.outputs.empty() ? NodeOperand{} : on.outputs.front();
  Attention attention = shape;
  attention.qkv = qkv.data.as<const float>();
  attention.output = output.data;
  attention.scratch = on.scratch;
  return attention_tasks(attention, {.polls_input = qkv.link == Link::polled,
                                     .hands_off = output.link == Link::polled,
                                     .tiled_output = output.link == Link::tiled,
                                     .hides_scratch = on.hides_scratch,
                                     .matches_one_row = matches_one_row,
                                     .only_appends = on.outputs.empty()});
}

Attention describe_attention(const Recording& recording, family::Pages pages, family::Value qkv,
                             const family::AttentionOptions& options) {
  const family::PagedKv& kv = recording.declared(pages);
  const ForwardStep& step = recording.step();
  recording.check("The input of attention", qkv, {}, DataType::fp32);
  const int heads = qkv.width / kv.head_dim - 2 * kv.kv_heads;
  if (heads < 1 || qkv.width % kv.head_dim != 0) {
    throw InvalidArgument(
        fmt::format("The input of attention has {} columns, but needs heads of {}: the queries, {} keys and {} values.",
                    qkv.width, kv.head_dim, kv.kv_heads, kv.kv_heads));
  }
  const LayerCache cache = recording.placed(pages);
  return {.shape = attention_shape(kv, heads, recording.type(), step.cache_format),
          .rows = step.rows,
          .sequences = step.sequences,
          .page_table = cache.page_table,
          .cache = cache.pages,
          .rope_frequencies = recording.placed(options.rope_frequencies),
          .scale = options.scale,
          .window = kv.window,
          .soft_cap = options.soft_cap,
          .sinks = recording.placed(options.sinks),
          .qk_norm = recording.placed(options.qk_norm),
          .norm_epsilon = recording.norm_epsilon(),
          .separate_rows = step.separate_rows,
          .both_ways = options.both_ways};
}

NodeScratch attention_scratch(const Attention& attention, bool matches_one_row) {
  const bool can_hide = can_poll(attention.shape);
  if (!matches_one_row) return {kAttentionScratch, attention_scratch_bytes(attention.shape, attention.rows), can_hide};
  // Where its counts lie follows from its size.
  const std::size_t bytes = matching_scratch_bytes(attention.shape, attention.rows);
  return {fmt::format("{}.{}", kAttentionScratch, bytes), bytes, can_hide};
}

family::Value add_attention_node(Recording& recording, const Attention& attention, family::Value qkv) {
  const bool polls = can_poll(attention.shape);
  const bool matches = recording.role().matches_one_row;
  const family::Value output =
      recording.new_value(attention.rows, attention.shape.heads * attention.shape.head_dim, recording.type());
  // It knows its rows by their positions, and a GEMM by `live_rows`. ForwardStep demands that the two agree.
  recording.add(
      {.inputs = {{.value = qkv.index, .can_poll = polls}},
       .outputs = {{.value = output.index, .can_hand_off = polls, .can_tile = !matches}},
       .scratch = attention_scratch(attention, matches),
       .tasks = [attention, matches](const NodeOperands& on) { return attention_node_tasks(attention, matches, on); }});
  return output;
}

}  // namespace

family::Value record_attention(Recording& recording, family::Pages pages, family::Value qkv,
                               const family::AttentionOptions& options) {
  return add_attention_node(recording, describe_attention(recording, pages, qkv, options), qkv);
}

void record_append(Recording& recording, family::Pages pages, family::Value qkv,
                   const family::AttentionOptions& options) {
  Attention attention = describe_attention(recording, pages, qkv, options);
  attention.both_ways = false;
  if (attention.rows == 1 && can_poll(attention.shape)) {
    // It is quicker to let the row attend to itself, since that task polls its input and holds up few SMs.
    attention.window = 1;
    add_attention_node(recording, attention, qkv);
    return;
  }
  recording.add({.inputs = {{qkv.index}},
                 .outputs = {},
                 .scratch = {kAttentionScratch, attention_scratch_bytes(attention.shape, attention.rows)},
                 .tasks = [attention](const NodeOperands& on) { return attention_node_tasks(attention, false, on); }});
}

}  // namespace everkernel::detail
