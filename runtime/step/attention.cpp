// Attention as a node. All that a step knows of its links is here.
#include <fmt/core.h>

#include "kernels/attention/attention_tasks.hpp"
#include "runtime/step/recording.hpp"

namespace everkernel::detail {
namespace {

/// `shape` lacks only the memory of its values.
std::vector<Task> attention_node_tasks(const Attention& shape, const NodeOperands& on) {
  const NodeOperand& qkv = on.inputs.front();
  const NodeOperand& output = on.outputs.front();
  Attention attention = shape;
  attention.qkv = qkv.data.as<const float>();
  attention.output = output.data;
  attention.scratch = on.scratch;
  return attention_tasks(attention, {.polls_input = qkv.link == Link::polled,
                                     .hands_off = output.link == Link::polled,
                                     .tiled_output = output.link == Link::tiled,
                                     .hides_scratch = on.hides_scratch});
}

}  // namespace

family::Value record_attention(Recording& recording, family::Pages pages, family::Value qkv,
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
  const Attention attention{.shape = attention_shape(kv, heads, recording.type(), step.cache_format),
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
                            .separate_rows = step.separate_rows};
  const bool polls = can_poll(attention.shape);
  const NodeScratch scratch{
      .name = kAttentionScratch, .bytes = attention_scratch_bytes(attention.shape, step.rows), .can_hide = polls};
  const family::Value output = recording.new_value(step.rows, heads * kv.head_dim, recording.type());
  // It knows its rows by their positions, and a GEMM by `live_rows`. ForwardStep demands that the two agree.
  recording.add({.inputs = {{.value = qkv.index, .can_poll = polls}},
                 .outputs = {{.value = output.index, .can_hand_off = polls, .can_tile = true}},
                 .scratch = scratch,
                 .tasks = [attention](const NodeOperands& on) { return attention_node_tasks(attention, on); }});
  return output;
}

}  // namespace everkernel::detail
