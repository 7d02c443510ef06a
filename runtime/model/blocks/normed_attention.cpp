// A block that shares an earlier one's keys and values also appends them again. That stores what is there already, and
// lets it use the same attention tasks as any other.
#include "runtime/model/blocks/normed_attention.hpp"

#include <optional>
#include <vector>

#include "kernels/heads/heads.hpp"

namespace everkernel::detail {
namespace {

family::Matrix declare_qkv(family::Declarations& declare, const NormedAttentionBlock& block) {
  family::Projection projection{{block.module + "q_proj"}, block.bias};
  family::MatrixShape shape{{declare.shape().heads * block.kv.head_dim}, declare.shape().hidden};
  if (block.source != KvSource::earlier) projection.modules.push_back(block.module + "k_proj");
  if (block.source == KvSource::own) projection.modules.push_back(block.module + "v_proj");
  shape.outputs.resize(projection.modules.size(), block.kv.kv_heads * block.kv.head_dim);
  return declare.matrix(projection, shape);
}

family::Vector declare_head_gains(family::Declarations& declare, const NormedAttentionBlock& block) {
  std::vector<family::StoredVector> gains{{block.module + "q_norm.weight", {block.kv.head_dim}}};
  if (block.source != KvSource::earlier) gains.push_back({block.module + "k_norm.weight", {block.kv.head_dim}});
  return declare.vector(gains);
}

family::Value normed_heads(family::StepBuilder& step, family::Value projected, std::optional<family::Value> earlier,
                           family::Vector gains, int heads, const family::PagedKv& kv) {
  const auto tasks = [heads, kv_heads = kv.kv_heads, size = kv.head_dim, width = projected.width,
                      epsilon = step.norm_epsilon()](const family::Operands& on) {
    return std::vector{
        norm_heads(size, {.projected = on.inputs[0].handed<float>(),
                          .earlier = on.inputs.size() > 1 ? on.inputs[1].handed<float>() : Handed<float>(),
                          .gains = on.vectors[0],
                          .rows = on.sequences,
                          .output = on.outputs[0].as<float>(),
                          .heads = heads,
                          .kv_heads = kv_heads,
                          .projected_heads = width / size,
                          .norm_epsilon = epsilon,
                          .hands_off = on.outputs[0].polled})};
  };
  std::vector<family::Input> inputs{{projected, true}};
  if (earlier) inputs.push_back({*earlier, true});
  return step.add({.inputs = inputs,
                   .outputs = {{.width = (heads + 2 * kv.kv_heads) * kv.head_dim, .can_hand_off = true}},
                   .vectors = {gains},
                   .tasks = tasks})[0];
}

}  // namespace

family::Build NormedAttentionBlock::operator()(family::Declarations& declare) const {
  const int heads = declare.shape().heads;
  const int width = declare.shape().hidden;
  const family::NormWeights input_norm = declare.norm(norm, width);
  const family::Matrix to_qkv = declare_qkv(declare, *this);
  const family::Vector gains = declare_head_gains(declare, *this);
  const family::AttentionOptions options{.rope_frequencies = declare.constant(rope.frequencies),
                                         .scale = static_cast<float>(rope.gain * rope.gain)};
  const family::Pages pages = declare.pages(kv);
  const family::Matrix output = declare.matrix({{module + "o_proj"}, bias}, {{width}, heads * kv.head_dim});
  const NormedResidual finish(declare, end);

  return [=, kv = kv, shares = source == KvSource::earlier](family::StepBuilder& step, family::Value hidden) {
    const family::Value projected = step.linear(to_qkv, hidden, {.norm = input_norm});
    const std::optional<family::Value> earlier = shares ? std::optional(step.kept(kv.name)) : std::nullopt;
    const family::Value qkv = normed_heads(step, projected, earlier, gains, heads, kv);
    if (!shares && !kv.name.empty()) step.keep(kv.name, qkv);
    return finish(step, hidden, {step.linear(output, step.attention(pages, qkv, options))});
  };
}

}  // namespace everkernel::detail
