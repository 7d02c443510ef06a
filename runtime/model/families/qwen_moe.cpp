// Qwen's mixtures of experts, with the attention of their dense namesakes. Qwen2's have a shared expert with a gate.
#include <climits>
#include <vector>

#include "runtime/model/families/expert_settings.hpp"
#include "runtime/model/families/families.hpp"

namespace everkernel {
namespace family {
namespace {

std::vector<bool> read_sparse_layers(const Setting& config, int layers) {
  const int step = config["decoder_sparse_step"].integer(1, INT_MAX, 1);
  std::vector<bool> sparse(layers);
  for (int layer = 0; layer < layers; ++layer) sparse[layer] = (layer + 1) % step == 0;
  const Setting dense = config["mlp_only_layers"];
  for (const Setting& index : dense ? dense.elements() : std::vector<Setting>()) {
    if (const int layer = index.integer(0, INT_MAX); layer < layers) sparse[layer] = false;
  }
  return sparse;
}

void add_qwen_experts(const Setting& config, const HasTensor& has_tensor, ExpertsBlock block, Architecture& model) {
  block.router.normalizes = config["norm_topk_prob"].flag(false);
  const std::vector<bool> sparse = read_sparse_layers(config, model.shape.layers);
  for (int layer = 0; layer < model.shape.layers; ++layer) {
    detail::name_qwen_experts(block, detail::layer_prefix(layer) + "mlp.", has_tensor);
    if (sparse[layer]) detail::replace_feed_forward(model, layer, block);
  }
}

Architecture describe_qwen2_moe(const Setting& config, const HasTensor& has_tensor) {
  Architecture model = detail::describe_unbiased_llama(config, {{2048, 24, 16, 16, 0, 5632, 151936, 32768}});
  detail::set_qwen_windows(config, model, [&](int layer) {
    return layer % 2 == 0 && layer < config["max_window_layers"].number(-1e30, 1e30, 28);
  });
  for (AttentionBlock* attention : model.all<AttentionBlock>()) attention->qkv.bias = config["qkv_bias"].flag(true);
  ExpertsBlock block = detail::read_experts(config["num_experts"], config, "moe_intermediate_size", {60, 4, 1408});
  block.shared.ffn = detail::read_ffn(config["shared_expert_intermediate_size"], 5632);
  add_qwen_experts(config, has_tensor, block, model);
  return model;
}

Architecture describe_qwen3_moe(const Setting& config, const HasTensor& has_tensor) {
  Architecture model = detail::describe_unbiased_llama(config, {{2048, 24, 32, 4, 0, 6144, 151936, 32768}});
  detail::set_one_window(config, model, detail::read_qwen_window(config));
  detail::add_qwen3_attention(config, model, "model.");
  const Setting count = detail::expert_count(config, "num_experts", "num_local_experts");
  add_qwen_experts(config, has_tensor, detail::read_experts(count, config, "moe_intermediate_size", {128, 8, 768}),
                   model);
  return model;
}

}  // namespace
}  // namespace family

void detail::name_qwen_experts(family::ExpertsBlock& block, const std::string& mlp,
                               const family::HasTensor& has_tensor) {
  block.logits = {{mlp + "gate"}};
  name_experts(block, mlp + "experts", {"gate_proj", "up_proj", "down_proj"}, has_tensor);
  block.shared.up = {{mlp + "shared_expert.gate_proj", mlp + "shared_expert.up_proj"}};
  block.shared.down = {{mlp + "shared_expert.down_proj"}};
  block.shared.gate = {{mlp + "shared_expert_gate"}};
}

std::vector<Family> detail::qwen_moe_families() {
  return {{"qwen2_moe", {"Qwen2MoeForCausalLM"}, family::describe_qwen2_moe},
          {"qwen3_moe", {"Qwen3MoeForCausalLM"}, family::describe_qwen3_moe}};
}

}  // namespace everkernel
