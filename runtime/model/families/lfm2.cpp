// LFM2: most layers have a short convolution in the place of attention. Its mixtures of experts have a sigmoid router.
#include <fmt/core.h>

#include <climits>
#include <cmath>

#include "runtime/model/blocks/short_convolution.hpp"
#include "runtime/model/families/expert_settings.hpp"
#include "runtime/model/families/families.hpp"

namespace everkernel {
namespace family {
namespace {

/// The config has the size that a feed-forward block without a gate would have.
int read_lfm2_ffn(const Setting& config, int given) {
  const Setting setting = config[config["block_ff_dim"] ? "block_ff_dim" : "intermediate_size"];
  double size = setting.integer(1, INT_MAX, given);
  if (config["block_auto_adjust_ff_dim"].flag(true)) {
    size = std::floor(2 * size / 3);
    if (const Setting factor = config["block_ffn_dim_multiplier"]; factor || !factor.is_present()) {
      const int multiple = config["block_multiple_of"].integer(1, INT_MAX, 256);
      size = std::ceil(std::floor(factor.number(0, 1e3, 1) * size) / multiple) * multiple;
    }
  }
  if (size < 8 || size > kLargestShape.ffn || std::fmod(size, 8) != 0) {
    setting.refuse(
        fmt::format("it comes to {}, and only multiples of 8 up to {} are supported.", size, kLargestShape.ffn));
  }
  return static_cast<int>(size);
}

std::vector<bool> read_attention_layers(const Setting& config, int layers) {
  const Setting types = config["layer_types"];
  const Setting indices = config["full_attn_idxs"];
  std::vector<bool> attends;
  if (types) {
    for (const Setting& type : types.elements()) {
      attends.push_back(type.text() == "full_attention");
      if (!attends.back() && type.text() != "conv") type.refuse("only full_attention and conv are supported.");
    }
    if (std::ssize(attends) != layers) types.refuse(fmt::format("must list all {} layers.", layers));
    return attends;
  }
  attends.assign(layers, !indices);
  for (const Setting& index : indices ? indices.elements() : std::vector<Setting>()) {
    if (const int layer = index.integer(0, INT_MAX); layer < layers) attends[layer] = true;
  }
  return attends;
}

Architecture describe_lfm2_layers(const Setting& config, const Shape& defaults) {
  Architecture model{.shape = read_shape(config, defaults),
                     .norm_epsilon = static_cast<float>(config["norm_eps"].number(0, 1, 1e-5)),
                     .embeddings = "model.embed_tokens",
                     .final_norm = {"model.embedding_norm"},
                     .head = "lm_head",
                     .tied = config["tie_embedding"].flag(config["tie_word_embeddings"].flag(true))};
  const std::vector<bool> attends = read_attention_layers(config, model.shape.layers);
  const Rope rope = read_rope(config, model.shape, "", 1e6);
  const bool bias = config["conv_bias"].flag(false);
  for (int i = 0; i < model.shape.layers; ++i) {
    const std::string layer = detail::layer_prefix(i);
    const std::string attention = layer + "self_attn.";
    if (attends[i]) {
      model.blocks.emplace_back(
          AttentionBlock{.norm = {layer + "operator_norm"},
                         .qkv = {{attention + "q_proj", attention + "k_proj", attention + "v_proj"}},
                         .query_norm = {attention + "q_layernorm"},
                         .key_norm = {attention + "k_layernorm"},
                         .rope = rope,
                         .output = {{attention + "out_proj"}}});
    } else {
      model.blocks.emplace_back(ShortConvolutionBlock{.norm = {layer + "operator_norm"},
                                                      .input = {{layer + "conv.in_proj"}, bias},
                                                      .convolution = layer + "conv.conv",
                                                      .taps = config["conv_L_cache"].integer(2, 16, 3),
                                                      .bias = bias,
                                                      .output = {{layer + "conv.out_proj"}, bias}});
    }
    model.blocks.emplace_back(FeedForwardBlock{.norm = {layer + "ffn_norm"},
                                               .up = {{layer + "feed_forward.w1", layer + "feed_forward.w3"}},
                                               .down = {{layer + "feed_forward.w2"}}});
  }
  return model;
}

Architecture describe_lfm2(const Setting& config, const HasTensor& /*has_tensor*/) {
  Architecture model = describe_lfm2_layers(config, {2560, 32, 32, 8, 0, 12288, 65536, 128000});
  model.shape.ffn = read_lfm2_ffn(config, model.shape.ffn);
  return model;
}

Architecture describe_lfm2_moe(const Setting& config, const HasTensor& has_tensor) {
  if (!config["layer_types"]) config["layer_types"].refuse("this family needs the list.");
  Architecture model = describe_lfm2_layers(config, {2048, 32, 32, 8, 0, 7168, 65536, 128000});
  ExpertsBlock block = detail::read_experts(config["num_experts"], config, "moe_intermediate_size", {32, 4, 1792});
  block.router = {.score = RouterScore::sigmoid,
                  .normalizes = config["norm_topk_prob"].flag(true),
                  .epsilon = 1e-6F,
                  .scale = static_cast<float>(config["routed_scaling_factor"].number(-1e6, 1e6, 1))};
  for (int layer = config["num_dense_layers"].integer(0, INT_MAX, 2); layer < model.shape.layers; ++layer) {
    const std::string module = detail::layer_prefix(layer) + "feed_forward.";
    block.logits = {{module + "gate"}};
    if (config["use_expert_bias"].flag(true)) block.selection_bias = module + "expert_bias";
    detail::name_experts(block, module + "experts", {"w1", "w3", "w2"}, has_tensor);
    detail::replace_feed_forward(model, layer, block);
  }
  return model;
}

}  // namespace
}  // namespace family

std::vector<Family> detail::lfm2_families() {
  return {{"lfm2", {"Lfm2ForCausalLM"}, family::describe_lfm2},
          {"lfm2_moe", {"Lfm2MoeForCausalLM"}, family::describe_lfm2_moe}};
}

}  // namespace everkernel
