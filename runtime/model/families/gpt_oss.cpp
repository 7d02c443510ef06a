// gpt-oss: attention with sinks, a window in every other layer, and experts with biases and a clamped SwiGLU.
#include <climits>
#include <string>
#include <vector>

#include "runtime/model/families/expert_settings.hpp"
#include "runtime/model/families/families.hpp"

namespace everkernel {
namespace family {
namespace {

constexpr Shape kGptOssSizes{2880, 36, 64, 8, 64, 2880, 201088, 131072};
constexpr float kGptOssLimit = 7;

ExpertsBlock read_gpt_oss_experts(const Setting& config) {
  // transformers follows it for MXFP4 weights, but not for plain ones.
  if (config["swiglu_limit"].number(-1e30, 1e30, kGptOssLimit) != kGptOssLimit) {
    config["swiglu_limit"].refuse("only 7 is supported.");
  }
  const Setting count = detail::expert_count(config, "num_local_experts", "num_experts");
  ExpertsBlock block = detail::read_experts(count, config, "intermediate_size", {128, 4, kGptOssSizes.ffn});
  block.swiglu_limit = kGptOssLimit;
  return block;
}

Architecture describe_gpt_oss(const Setting& config, const HasTensor& /*has_tensor*/) {
  if (!config["rope_parameters"] && !config["rope_scaling"]) config["rope_scaling"].refuse("this family needs it.");
  Architecture model =
      detail::describe_unbiased_llama(config, {.shape = kGptOssSizes, .norm_epsilon = 1e-5, .rope_theta = 150000});
  const std::vector<bool> sliding = read_sliding_layers(config, model.shape, [](int layer) { return layer % 2 == 0; });
  const Setting window = config["sliding_window"];
  detail::set_windows(model, sliding, window.integer(1, INT_MAX, window.is_present() ? 0 : 128));

  ExpertsBlock block = read_gpt_oss_experts(config);
  for (int layer = 0; layer < model.shape.layers; ++layer) {
    const std::string prefix = detail::layer_prefix(layer);
    AttentionBlock& attention = *model.all<AttentionBlock>()[layer];
    attention.qkv.bias = attention.output.bias = config["attention_bias"].flag(true);
    attention.sinks = prefix + "self_attn.sinks";
    block.norm = {prefix + "post_attention_layernorm"};
    block.logits = {{prefix + "mlp.router"}, true};
    block.up = {.name = prefix + "mlp.experts.gate_up_proj", .bias = true, .transposed = true, .interleaved = true};
    block.down = {.name = prefix + "mlp.experts.down_proj", .bias = true, .transposed = true};
    model.blocks[2 * layer + 1] = block;
  }
  return model;
}

}  // namespace
}  // namespace family

std::vector<Family> detail::gpt_oss_families() {
  return {{"gpt_oss", {"GptOssForCausalLM"}, family::describe_gpt_oss}};
}

}  // namespace everkernel
