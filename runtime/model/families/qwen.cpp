// Qwen2 and 2.5 have biases on queries, keys and values. Qwen3 has a norm on queries and keys instead.
#include <climits>

#include "runtime/model/families/families.hpp"

namespace everkernel {
namespace family {
namespace {

Architecture describe_qwen(const Setting& config, const Shape& defaults) {
  Architecture model = detail::describe_unbiased_llama(config, defaults);
  const Setting setting = config["sliding_window"], in_use = config["use_sliding_window"];
  const int window = in_use.flag(false) ? setting.integer(1, INT_MAX, setting.is_present() ? 0 : 4096) : 0;
  const std::vector<bool> sliding = read_sliding_layers(config, model.shape, [&](int layer) {
    return window > 0 && layer >= config["max_window_layers"].number(-1e30, 1e30, 28);
  });
  for (std::size_t i = 0; i < model.layers.size(); ++i) {
    if (sliding[i] && window == 0) {
      (in_use.flag(false) ? setting : in_use).refuse("\"layer_types\" has a sliding layer, which needs a window.");
    }
    model.layers[i].attention.window = sliding[i] ? window : 0;
  }
  return model;
}

Architecture describe_qwen2(const Setting& config, const HasTensor& /*has_tensor*/) {
  Architecture model = describe_qwen(config, {.kv_heads = 32, .context = 32768});
  for (Layer& layer : model.layers) layer.attention.qkv.bias = true;
  return model;
}

Architecture describe_qwen3(const Setting& config, const HasTensor& /*has_tensor*/) {
  Architecture model = describe_qwen(config, {.kv_heads = 32, .head_dim = 128, .context = 32768});
  for (std::size_t i = 0; i < model.layers.size(); ++i) {
    const std::string attention = "model.layers." + std::to_string(i) + ".self_attn.";
    AttentionBlock& block = model.layers[i].attention;
    block.query_norm = {attention + "q_norm"};
    block.key_norm = {attention + "k_norm"};
    block.qkv.bias = block.output.bias = config["attention_bias"].flag(false);
  }
  return model;
}

}  // namespace
}  // namespace family

Family detail::qwen2_family() { return {"qwen2", {"Qwen2ForCausalLM"}, family::describe_qwen2}; }

Family detail::qwen3_family() { return {"qwen3", {"Qwen3ForCausalLM"}, family::describe_qwen3}; }

}  // namespace everkernel
