// Gemma 4: larger heads in its full layers, a norm on the values, and a factor on each layer's result. The small models
// have embeddings for each layer, and share keys and values. One has experts beside its feed-forward networks.
#include <fmt/core.h>

#include <cmath>
#include <utility>

#include "kernels/embedding/embedding.hpp"
#include "runtime/model/blocks/layer_embeddings.hpp"
#include "runtime/model/blocks/normed_feed_forward.hpp"
#include "runtime/model/families/expert_settings.hpp"
#include "runtime/model/families/families.hpp"
#include "runtime/model/families/gemma4_settings.hpp"

namespace everkernel {
namespace family {
namespace {

detail::ExpertsBeside gemma4_experts(const Setting& config, const std::string& layer, int hidden, Activation activation,
                                     const HasTensor& has_tensor) {
  const Setting choices = config["top_k_experts"];
  ExpertsBlock block{.norm = Norm{layer + "pre_feedforward_layernorm_2"},
                     .experts = config["num_experts"].integer(1, kMostExperts),
                     .choices = choices.integer(1, kMostChoices),
                     .ffn = detail::read_ffn(config["moe_intermediate_size"], std::nullopt),
                     .logits = {{layer + "router.proj"}},
                     .activation = activation};
  if (block.choices > block.experts) choices.refuse(fmt::format("there are only {} experts.", block.experts));
  detail::name_experts(block, layer + "experts", {"gate_proj", "up_proj", "down_proj"}, has_tensor);
  const StoredVector gains{
      .tensor = layer + "router.scale", .shape = {hidden}, .factor = 1 / std::sqrt(static_cast<float>(hidden))};
  return {block,
          {gains, layer + "router.per_expert_scale"},
          layer + "post_feedforward_layernorm_1",
          layer + "post_feedforward_layernorm_2"};
}

/// Returns their width, or 0 if there are none.
int add_gemma4_embeddings(const Setting& config, Architecture& model, const std::string& prefix) {
  const Setting size = config["hidden_size_per_layer_input"];
  const int width = size.integer(0, detail::kWidestLayerInput, size.is_present() ? 0 : 256);
  if (width % 8 != 0) size.refuse("only multiples of 8 are supported.");
  if (width == 0) return 0;
  const Setting rows = config["vocab_size_per_layer_input"];
  const int vocabulary = rows.integer(1, kLargestShape.vocabulary, 262144);
  if (vocabulary < model.shape.vocabulary) rows.refuse("must be at least vocab_size.");
  // transformers gives the rows of an image the padding token's.
  model.blocks.emplace_back(
      detail::LayerEmbeddingsBlock{.table = prefix + "embed_tokens_per_layer",
                                   .vocabulary = vocabulary,
                                   .fallback = config["pad_token_id"].integer(0, vocabulary - 1, 0),
                                   .width = width,
                                   .projection = {{prefix + "per_layer_model_projection"}}});
  return width;
}

// The unified kind has other defaults, and neither experts nor embeddings for each layer.
Architecture describe_gemma4_layers(const Setting& config, const std::string& prefix, bool is_unified,
                                    const HasTensor& has_tensor) {
  const Shape shape = read_shape(config, {2304, 30, 8, 4, 256, 9216, 262144, is_unified ? 262144 : 131072});
  Architecture model{.shape = shape,
                     .norm_epsilon = static_cast<float>(config["rms_norm_eps"].number(0, 1, 1e-6)),
                     .embeddings = prefix + "embed_tokens",
                     .embedding_scale = std::sqrt(static_cast<float>(shape.hidden)),
                     .final_norm = {prefix + "norm"},
                     .head = "lm_head",
                     .tied = config["tie_word_embeddings"].flag(true),
                     .logit_cap = static_cast<float>(config["final_logit_softcapping"].number(1e-3, 1e9, 0))};
  const Activation activation = read_activation(config["hidden_activation"], Activation::gelu_tanh);
  const int own_width = is_unified ? 0 : add_gemma4_embeddings(config, model, prefix);
  std::vector<detail::NormedAttentionBlock> attentions =
      detail::read_gemma4_attentions(config, shape, is_unified ? 1024 : 512);

  for (int i = 0; i < shape.layers; ++i) {
    const std::string layer = detail::layer_prefix(i, prefix);
    detail::NormedAttentionBlock& attention = attentions[i];
    attention.norm = {layer + "input_layernorm"};
    attention.module = layer + "self_attn.";
    attention.end = {layer + "post_attention_layernorm"};
    model.blocks.emplace_back(attention);
    const bool shares = attention.source == detail::KvSource::earlier;
    // The published files have these even in the layers that do not use them.
    if (shares)
      model.ignored_tensors.insert(model.ignored_tensors.end(), {attention.module + "k_", attention.module + "v_"});

    const std::string scale = layer + "layer_scalar";
    detail::NormedFeedForwardBlock network{
        .norm = {layer + "pre_feedforward_layernorm"},
        .up = {{layer + "mlp.gate_proj", layer + "mlp.up_proj"}},
        .ffn = shape.ffn * (shares && config["use_double_wide_mlp"].flag(false) ? 2 : 1),
        .activation = activation,
        .down = {{layer + "mlp.down_proj"}},
        .end = {layer + "post_feedforward_layernorm", own_width > 0 ? "" : scale}};
    if (!is_unified && config["enable_moe_block"].flag(false)) {
      network.experts = gemma4_experts(config, layer, shape.hidden, activation, has_tensor);
    }
    model.blocks.emplace_back(std::move(network));
    if (own_width == 0) continue;
    model.blocks.emplace_back(detail::LayerInputBlock{.layer = i,
                                                      .width = own_width,
                                                      .norm = {prefix + "per_layer_projection_norm"},
                                                      .gate = {{layer + "per_layer_input_gate"}},
                                                      .activation = activation,
                                                      .output = {{layer + "per_layer_projection"}},
                                                      .end = {layer + "post_per_layer_input_norm", scale}});
  }
  return model;
}

template <bool kUnified>
Architecture describe_gemma4_text(const Setting& config, const HasTensor& has_tensor) {
  return describe_gemma4_layers(config, "model.", kUnified, has_tensor);
}

template <bool kUnified>
Architecture describe_gemma4(const Setting& config, const HasTensor& has_tensor) {
  Architecture model = describe_gemma4_layers(config["text_config"], "model.language_model.", kUnified, has_tensor);
  model.ignored_tensors.insert(model.ignored_tensors.end(),
                               {"vision_tower.", "audio_tower.", "vision_embedder.", "embed_vision.", "embed_audio."});
  model.tied = config["tie_word_embeddings"].flag(true);
  return model;
}

}  // namespace
}  // namespace family

std::vector<Family> detail::gemma4_families() {
  return {{"gemma4_text", {"Gemma4ForCausalLM"}, family::describe_gemma4_text<false>, true},
          {"gemma4", {"Gemma4ForConditionalGeneration"}, family::describe_gemma4<false>, true},
          {"gemma4_unified_text", {"Gemma4UnifiedForCausalLM"}, family::describe_gemma4_text<true>, true},
          {"gemma4_unified", {"Gemma4UnifiedForConditionalGeneration"}, family::describe_gemma4<true>, true}};
}

}  // namespace everkernel
