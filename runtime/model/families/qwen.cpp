// Qwen2 and 2.5 have biases on queries, keys and values. Qwen3 has a norm on queries and keys instead, and is also the
// text model of Qwen3-VL.
#include <algorithm>
#include <climits>

#include "runtime/model/families/families.hpp"

namespace everkernel {

int detail::read_qwen_window(const family::Setting& config) {
  const family::Setting setting = config["sliding_window"];
  return config["use_sliding_window"].flag(false) ? setting.integer(1, INT_MAX, setting.is_present() ? 0 : 4096) : 0;
}

void detail::set_qwen_windows(const family::Setting& config, family::Architecture& model,
                              const std::function<bool(int layer)>& fallback) {
  const int window = read_qwen_window(config);
  const std::vector<bool> sliding =
      read_sliding_layers(config, model.shape, [&](int layer) { return window > 0 && fallback(layer); });
  if (window == 0 && std::ranges::count(sliding, true) > 0) {
    const bool in_use = config["use_sliding_window"].flag(false);
    config[in_use ? "sliding_window" : "use_sliding_window"].refuse(
        "\"layer_types\" has a sliding layer, which needs a window.");
  }
  set_windows(model, sliding, window);
}

void detail::add_qwen3_attention(const family::Setting& config, family::Architecture& model,
                                 const std::string& prefix) {
  const auto attentions = model.all<family::AttentionBlock>();
  for (std::size_t i = 0; i < attentions.size(); ++i) {
    attentions[i]->query_norm = {layer_prefix(i, prefix) + "self_attn.q_norm"};
    attentions[i]->key_norm = {layer_prefix(i, prefix) + "self_attn.k_norm"};
  }
  read_attention_bias(config, model);
}

namespace family {
namespace {

Architecture describe_qwen(const Setting& config, const Shape& defaults) {
  Architecture model = detail::describe_unbiased_llama(config, {defaults});
  detail::set_qwen_windows(config, model,
                           [&](int layer) { return layer >= config["max_window_layers"].number(-1e30, 1e30, 28); });
  return model;
}

Architecture describe_qwen2(const Setting& config, const HasTensor& /*has_tensor*/) {
  Architecture model = describe_qwen(config, {.kv_heads = 32, .context = 32768});
  for (AttentionBlock* attention : model.all<AttentionBlock>()) attention->qkv.bias = true;
  return model;
}

Architecture describe_qwen3(const Setting& config, const HasTensor& /*has_tensor*/) {
  Architecture model = describe_qwen(config, {.kv_heads = 32, .head_dim = 128, .context = 32768});
  detail::add_qwen3_attention(config, model, "model.");
  return model;
}

// Its RoPE has three axes, but text has the same position on all of them.
Architecture describe_qwen3_vl(const Setting& config, const HasTensor& /*has_tensor*/) {
  constexpr Shape kSizes{4096, 32, 32, 32, 128, 22016, 151936, 128000};
  const std::string prefix = "model.language_model.";
  const Setting text = config["text_config"];
  Architecture model = detail::describe_unbiased_llama(text, {.shape = kSizes, .rope_theta = 5e5}, prefix);
  detail::refuse_windows(text, model.shape);
  detail::add_qwen3_attention(text, model, prefix);
  model.tied = config["tie_word_embeddings"].flag(model.tied);
  model.ignored_tensors.emplace_back(".visual.");
  return model;
}

}  // namespace
}  // namespace family

std::vector<Family> detail::qwen_families() {
  return {{"qwen2", {"Qwen2ForCausalLM"}, family::describe_qwen2},
          {"qwen3", {"Qwen3ForCausalLM"}, family::describe_qwen3},
          {"qwen3_vl", {"Qwen3VLForConditionalGeneration"}, family::describe_qwen3_vl}};
}

}  // namespace everkernel
