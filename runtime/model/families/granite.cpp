// Granite: Llama with factors on the embeddings, the scores, each block's output and the logits. Its mixtures of
// experts have the same factors.
#include <utility>

#include "kernels/scale/scale.hpp"
#include "runtime/model/families/expert_settings.hpp"
#include "runtime/model/families/families.hpp"

namespace everkernel {
namespace family {
namespace {

/// hidden *= factor
Block scaling_block(double factor) {
  return [factor = static_cast<float>(factor)](Declarations& /*declare*/) {
    return [factor](StepBuilder& step, Value hidden) {
      const auto tasks = [=](const Operands& on) {
        return std::vector{detail::scale_rows(on.outputs[0].as<float>(),
                                              {.width = hidden.width, .factor = factor, .live_rows = on.live_rows})};
      };
      return step.add({.inputs = {{hidden}}, .outputs = {{.width = hidden.width, .updates = 0}}, .tasks = tasks})[0];
    };
  };
}

constexpr Shape kGraniteSizes{4096, 32, 32, 0, 0, 11008, 32000, 2048};

Architecture with_granite_factors(const Setting& config, Architecture model) {
  detail::refuse_windows(config, model.shape);
  const auto factor = [&](const char* key) { return config[key].number(1e-6, 1e6, 1); };
  for (AttentionBlock* attention : model.all<AttentionBlock>()) attention->scale = factor("attention_multiplier");
  model.logit_scale = static_cast<float>(1 / factor("logits_scaling"));

  // The residual stream is kept divided by the blocks' factor, so their outputs are added as they are. Only RMSNorms
  // read it, and with their epsilon scaled alike they give the same.
  const double residual = factor("residual_multiplier");
  model.blocks.insert(model.blocks.begin(), scaling_block(factor("embedding_multiplier") / residual));
  model.norm_epsilon = static_cast<float>(model.norm_epsilon / (residual * residual));
  return model;
}

Architecture describe_granite(const Setting& config, const HasTensor& /*has_tensor*/) {
  return with_granite_factors(config, describe_llama(config, kGraniteSizes));
}

Architecture describe_granite_moe(const Setting& config, const HasTensor& has_tensor) {
  Architecture model = detail::describe_unbiased_llama(config, {kGraniteSizes});
  detail::read_attention_bias(config, model);
  ExpertsBlock block =
      detail::read_experts(config["num_local_experts"], config, "intermediate_size", {8, 2, kGraniteSizes.ffn});
  for (int layer = 0; layer < model.shape.layers; ++layer) {
    const std::string module = detail::layer_prefix(layer) + "block_sparse_moe.";
    const bool is_renamed = detail::is_saved(module + "router.weight", has_tensor);
    block.logits = {{module + (is_renamed ? "router" : "router.layer")}};
    block.up = {module + (is_renamed ? "experts.gate_up_proj" : "input_linear.weight")};
    block.down = {module + (is_renamed ? "experts.down_proj" : "output_linear.weight")};
    detail::replace_feed_forward(model, layer, block);
  }
  return with_granite_factors(config, std::move(model));
}

}  // namespace
}  // namespace family

std::vector<Family> detail::granite_families() {
  return {{"granite", {"GraniteForCausalLM"}, family::describe_granite},
          {"granitemoe", {"GraniteMoeForCausalLM"}, family::describe_granite_moe}};
}

}  // namespace everkernel
