// The text models of Qwen3.5 to 3.8. Most layers have a gated DeltaNet, and the others a gated attention that turns a
// part of each head. Its RoPE has three axes, but text has the same position on all of them.
#include <fmt/core.h>

#include <climits>

#include "runtime/model/blocks/gated_delta.hpp"
#include "runtime/model/families/expert_settings.hpp"
#include "runtime/model/families/families.hpp"

namespace everkernel {
namespace family {
namespace {

std::vector<bool> read_delta_layers(const Setting& config, int layers) {
  std::vector<bool> is_delta;
  const Setting types = config["layer_types"];
  if (!types) {
    const int interval = config["full_attention_interval"].integer(1, INT_MAX, 4);
    for (int layer = 1; layer <= layers; ++layer) is_delta.push_back(layer % interval != 0);
    return is_delta;
  }
  for (const Setting& type : types.elements()) {
    // transformers still takes the older names.
    const std::string name = type.text();
    is_delta.push_back(name == "linear_attention" || name == "mamba" || name == "conv");
    if (!is_delta.back() && name != "full_attention" && name != "attention") {
      type.refuse("only full_attention and linear_attention are supported.");
    }
  }
  if (std::ssize(is_delta) != layers) types.refuse(fmt::format("must list all {} layers.", layers));
  return is_delta;
}

detail::DeltaShape read_delta_shape(const Setting& config) {
  const auto read_dim = [&](const char* key) {
    const int size = config[key].integer(16, detail::kMostDeltaDim, 128);
    if (size % 16 != 0) config[key].refuse("only multiples of 16 are supported.");
    return size;
  };
  const detail::DeltaShape shape{.key_heads = config["linear_num_key_heads"].integer(1, kLargestShape.heads, 16),
                                 .value_heads = config["linear_num_value_heads"].integer(1, kLargestShape.heads, 32),
                                 .key_dim = read_dim("linear_key_head_dim"),
                                 .value_dim = read_dim("linear_value_head_dim"),
                                 .taps = config["linear_conv_kernel_dim"].integer(2, detail::kMostDeltaTaps, 4)};
  if (shape.value_heads % shape.key_heads != 0) {
    config["linear_num_key_heads"].refuse(fmt::format("must divide the {} value heads.", shape.value_heads));
  }
  if (read_activation(config["hidden_act"], Activation::silu) != Activation::silu) {
    config["hidden_act"].refuse("only silu is supported in a DeltaNet.");
  }
  return shape;
}

void add_qwen3_5_experts(const Setting& text, const std::string& prefix, const HasTensor& has_tensor,
                         Architecture& model) {
  ExpertsBlock block = detail::read_experts(text["num_experts"], text, "moe_intermediate_size", {256, 8, 512});
  block.shared.ffn = detail::read_ffn(text["shared_expert_intermediate_size"], 512);
  for (int layer = 0; layer < model.shape.layers; ++layer) {
    detail::name_qwen_experts(block, detail::layer_prefix(layer, prefix) + "mlp.", has_tensor);
    detail::replace_feed_forward(model, layer, block);
  }
}

template <bool kMultimodal, bool kExperts>
Architecture describe_qwen3_5(const Setting& config, const HasTensor& has_tensor) {
  const Setting text = kMultimodal ? config["text_config"] : config;
  const std::string prefix = has_tensor("model.language_model.norm.weight") ? "model.language_model." : "model.";
  Architecture model = detail::describe_qwen3_5_attention(text, prefix, kExperts, has_tensor);
  model.tied = config["tie_word_embeddings"].flag(model.tied);
  model.ignored_tensors.insert(model.ignored_tensors.end(), {".visual.", "mtp."});
  const std::vector<bool> is_delta = read_delta_layers(text, model.shape.layers);
  for (std::size_t i = 0; i < is_delta.size(); ++i) {
    if (!is_delta[i]) continue;
    model.blocks[2 * i] = detail::GatedDeltaBlock{.norm = model.blocks[2 * i].target<AttentionBlock>()->norm,
                                                  .module = detail::layer_prefix(i, prefix) + "linear_attn.",
                                                  .shape = read_delta_shape(text)};
  }
  return model;
}

}  // namespace
}  // namespace family

family::Architecture detail::describe_qwen3_5_attention(const family::Setting& text, const std::string& prefix,
                                                        bool has_experts, const family::HasTensor& has_tensor) {
  constexpr family::NormKind kNorms = family::NormKind::rms_plus_one;
  const family::Shape sizes = has_experts ? family::Shape{2048, 40, 16, 2, 256, 512, 248320, 32768}
                                          : family::Shape{4096, 32, 16, 4, 256, 12288, 248320, 32768};
  family::Architecture model = describe_unbiased_llama(text, {.shape = sizes, .has_rope = false}, prefix);
  add_qwen3_attention(text, model, prefix);
  model.final_norm.kind = kNorms;
  for (family::FeedForwardBlock* block : model.all<family::FeedForwardBlock>()) block->norm.kind = kNorms;
  if (has_experts) family::add_qwen3_5_experts(text, prefix, has_tensor, model);

  const family::Rope rope = read_partial_rope(text, model.shape, 0.25);
  for (family::AttentionBlock* attention : model.all<family::AttentionBlock>()) {
    attention->norm.kind = attention->query_norm.kind = attention->key_norm.kind = kNorms;
    attention->rope = rope;
    attention->gated = true;
  }
  return model;
}

std::vector<Family> detail::qwen3_5_families() {
  return {{"qwen3_5", {"Qwen3_5ForConditionalGeneration"}, family::describe_qwen3_5<true, false>},
          {"qwen3_5_text", {"Qwen3_5ForCausalLM"}, family::describe_qwen3_5<false, false>},
          {"qwen3_5_moe", {"Qwen3_5MoeForConditionalGeneration"}, family::describe_qwen3_5<true, true>},
          {"qwen3_5_moe_text", {"Qwen3_5MoeForCausalLM"}, family::describe_qwen3_5<false, true>}};
}

}  // namespace everkernel
