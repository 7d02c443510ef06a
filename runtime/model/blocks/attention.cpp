// AttentionBlock. Like every built-in block, it is written with Declarations and StepBuilder alone.
#include <everkernel/family.hpp>

#include <cmath>
#include <string>

#include "kernels/built_in.hpp"
#include "kernels/heads/heads.hpp"
#include "runtime/model/blocks/residual.hpp"

namespace everkernel::family {
namespace {

bool turns_part_of_a_head(const AttentionBlock& block, const Shape& shape) {
  return !block.rope.frequencies.empty() && std::ssize(block.rope.frequencies) < shape.head_dim / 2;
}

void check_attention_block(const AttentionBlock& block, const Shape& shape) {
  using detail::require_rule;
  const bool has_norms = !block.query_norm.module.empty();
  require_rule(has_norms != block.key_norm.module.empty(),
               "AttentionBlock::query_norm and key_norm must be given together.");
  require_rule(block.query_norm.kind != NormKind::layer && block.key_norm.kind != NormKind::layer,
               "AttentionBlock::query_norm and key_norm must be RMSNorms.");
  require_rule(std::ssize(block.rope.frequencies) <= shape.head_dim / 2,
               "Rope::frequencies must have at most one value for each pair of a head's elements.");
  require_rule(!block.gated || !block.norms_span_heads,
               "A gated AttentionBlock cannot have norms that span its heads.");
  require_rule(std::isfinite(block.rope.gain) && block.rope.gain > 0, "Rope::gain must be finite and above 0.");
  require_rule(std::isfinite(block.query_growth.rate) && block.query_growth.period > 0,
               "QueryGrowth needs a finite rate, and a period above 0.");
  require_rule(std::isfinite(block.scale) && block.scale >= 0, "AttentionBlock::scale must be finite and 0 or more.");
  require_rule(std::isfinite(block.soft_cap) && block.soft_cap >= 0,
               "AttentionBlock::soft_cap must be finite and 0 or more.");
}

/// The gains for the queries, then those for the keys.
Vector declare_qk_norm(Declarations& declare, const AttentionBlock& block) {
  if (block.query_norm.module.empty()) return {};
  const Shape& shape = declare.shape();
  const auto gains = [&](const Norm& norm, int heads) {
    return StoredVector{norm.module + ".weight",
                        {(block.norms_span_heads ? heads : 1) * shape.head_dim},
                        norm.kind == NormKind::rms_plus_one ? 1.0F : 0.0F};
  };
  return declare.vector({gains(block.query_norm, shape.heads), gains(block.key_norm, shape.kv_heads)});
}

Value prepare_heads(StepBuilder& step, Value qkv, Vector gains, detail::HeadSettings settings, bool each_alone) {
  settings.norm_epsilon = step.norm_epsilon();
  const int width = settings.queries + 2 * settings.keys;
  const auto tasks = [settings, each_alone, gated = qkv.width > width](const Operands& on) {
    const detail::HeadArguments arguments{.qkv = on.inputs[0].handed<float>(),
                                          .gains = on.vectors[0],
                                          .rows = on.sequences,
                                          .output = on.outputs[0].as<float>(),
                                          .settings = settings,
                                          .hands_off = on.outputs[0].polled};
    return std::vector{each_alone ? detail::prepare_each_head(arguments, gated) : detail::prepare_heads(arguments)};
  };
  return step
      .add({.inputs = {{.value = qkv, .can_poll = true}},
            .outputs = {{.width = width, .can_hand_off = true}},
            .vectors = {gains},
            .tasks = tasks})
      .front();
}

Value gate_heads(StepBuilder& step, Value attended, Value qkv, const detail::HeadSettings& settings) {
  const auto tasks = [settings, type = attended.type](const Operands& on) {
    return std::vector{detail::gate_heads(type, {.attended = on.inputs[0].handed<std::uint32_t>(),
                                                 .qkv = on.inputs[1].handed<float>(),
                                                 .rows = on.sequences,
                                                 .output = on.outputs[0].data,
                                                 .queries = settings.queries,
                                                 .keys = settings.keys,
                                                 .head_dim = settings.head_dim,
                                                 .hands_off = on.outputs[0].polled})};
  };
  return step
      .add({.inputs = {{.value = attended, .can_poll = true}, {.value = qkv, .can_poll = true}},
            .outputs = {{.width = attended.width, .type = attended.type, .can_hand_off = true}},
            .tasks = tasks})
      .front();
}

}  // namespace

Build AttentionBlock::operator()(Declarations& declare) const {
  const Shape& shape = declare.shape();
  check_attention_block(*this, shape);
  const int queries = shape.heads * shape.head_dim;
  const int keys = shape.kv_heads * shape.head_dim;
  const NormWeights input_norm = declare.norm(norm, shape.hidden);
  const Matrix to_qkv = declare.matrix(qkv, {{gated ? 2 * queries : queries, keys, keys}, shape.hidden});
  const Vector qk_norm = declare_qk_norm(declare, *this);

  // The attention task turns whole heads, so pairs that are to stay get a frequency of 0, and no gain.
  const bool partial = turns_part_of_a_head(*this, shape);
  std::vector<float> frequencies = rope.frequencies;
  if (partial) frequencies.resize(shape.head_dim / 2);
  const double common_gain = partial ? 1 : rope.gain;
  const double score_scale = scale > 0 ? scale : 1 / std::sqrt(shape.head_dim);
  // Whatever changes the heads comes after their norm, so the task that does it takes the norm over.
  const bool prepares = partial || gated || (qk_norm && norms_span_heads) || query_growth.rate != 0;
  const bool each_alone = gated || (qk_norm && !norms_span_heads);
  const AttentionOptions options{.rope_frequencies = declare.constant(frequencies),
                                 .scale = static_cast<float>(common_gain * common_gain * score_scale),
                                 .soft_cap = static_cast<float>(soft_cap),
                                 .sinks = sinks.empty() ? Vector{} : declare.vector(sinks, {shape.heads}),
                                 .qk_norm = prepares ? Vector{} : qk_norm};
  const detail::HeadSettings settings{
      .queries = queries,
      .keys = keys,
      .head_dim = shape.head_dim,
      .turning_pairs = partial ? static_cast<int>(rope.frequencies.size()) : shape.head_dim / 2,
      .turning_gain = static_cast<float>(rope.gain / common_gain),
      .growth_rate = static_cast<float>(query_growth.rate),
      .growth_period = query_growth.period};

  const Pages pages = declare.pages({shape.kv_heads, shape.head_dim, window});
  const detail::ResidualProjection add_back(declare, output, queries, output_norm);
  return [=, gated = gated, may_skip = only_appends_when_following](StepBuilder& step, Value hidden) {
    const Value projected = step.linear(to_qkv, hidden, {.norm = input_norm});
    const Value heads = prepares ? prepare_heads(step, projected, qk_norm, settings, each_alone) : projected;
    if (may_skip && !step.is_drafting()) {
      step.append(pages, heads, options);
      return hidden;
    }
    const Value attended = step.attention(pages, heads, options);
    return add_back(step, gated ? gate_heads(step, attended, projected, settings) : attended, hidden);
  };
}

}  // namespace everkernel::family
