// Mistral is Llama without biases, and perhaps with a sliding window. Ministral 3's queries grow with their position.
// A multimodal checkpoint holds either. Mixtral is Mistral with experts.
#include <climits>

#include "runtime/model/families/expert_settings.hpp"
#include "runtime/model/families/families.hpp"

namespace everkernel {
namespace family {
namespace {

Architecture describe_mistral_text(const Setting& config, const std::string& prefix) {
  Architecture model = detail::describe_unbiased_llama(config, {{.kv_heads = 8, .context = 131072}}, prefix);
  const Setting setting = config["sliding_window"];
  const int window = setting.integer(1, INT_MAX, setting.is_present() ? 0 : 4096);
  if (window == 0) detail::refuse_windows(config, model.shape);
  detail::set_windows(model, read_sliding_layers(config, model.shape, [](int) { return true; }), window);
  return model;
}

Architecture describe_ministral3_text(const Setting& config, const std::string& prefix) {
  constexpr Shape kSizes{4096, 34, 32, 8, 128, 14336, 131072, 262144};
  Architecture model = detail::describe_unbiased_llama(config, {.shape = kSizes, .norm_epsilon = 1e-5}, prefix);
  const Setting rope = config[config["rope_scaling"] ? "rope_scaling" : "rope_parameters"];
  const QueryGrowth growth{rope["llama_4_scaling_beta"].number(-100, 100),
                           rope["original_max_position_embeddings"].integer(1, kLargestShape.context)};
  const int window = config["sliding_window"].integer(1, INT_MAX, 0);
  for (AttentionBlock* attention : model.all<AttentionBlock>()) {
    if (growth.period < model.shape.context) attention->query_growth = growth;
    attention->window = window;
  }
  return model;
}

Architecture describe_mistral3(const Setting& config, const HasTensor& has_tensor) {
  const Setting text = config["text_config"];
  const std::string type = text["model_type"].text("mistral");
  if (type != "mistral" && type != "ministral3")
    text["model_type"].refuse("only mistral and ministral3 are supported.");
  const detail::TextModelNames names(has_tensor);
  Architecture model = (type == "mistral" ? describe_mistral_text : describe_ministral3_text)(text, names.prefix);
  names.complete(model);
  model.tied = config["tie_word_embeddings"].flag(true);
  return model;
}

Architecture describe_mistral(const Setting& config, const HasTensor& /*has_tensor*/) {
  return describe_mistral_text(config, "model.");
}

Architecture describe_mixtral(const Setting& config, const HasTensor& has_tensor) {
  constexpr Shape kSizes{4096, 32, 32, 8, 0, 14336, 32000, 131072};
  Architecture model =
      detail::describe_unbiased_llama(config, {.shape = kSizes, .norm_epsilon = 1e-5, .rope_theta = 1e6});
  detail::set_one_window(config, model, config["sliding_window"].integer(1, INT_MAX, 0));
  const Setting count = detail::expert_count(config, "num_local_experts", "num_experts");
  ExpertsBlock block = detail::read_experts(count, config, "intermediate_size", {8, 2, kSizes.ffn});
  for (int layer = 0; layer < model.shape.layers; ++layer) {
    const std::string prefix = detail::layer_prefix(layer);
    const bool is_renamed = detail::is_saved(prefix + "mlp.gate.weight", has_tensor);
    const std::string module = prefix + (is_renamed ? "mlp." : "block_sparse_moe.");
    block.logits = {{module + "gate"}};
    detail::name_experts(block, module + "experts", {"w1", "w3", "w2"}, has_tensor);
    detail::replace_feed_forward(model, layer, block);
  }
  return model;
}

// Some multimodal configs have their text model's type.
Architecture describe_ministral3(const Setting& config, const HasTensor& has_tensor) {
  return config["text_config"] ? describe_mistral3(config, has_tensor) : describe_ministral3_text(config, "model.");
}

}  // namespace
}  // namespace family

std::vector<Family> detail::mistral_families() {
  return {{"mistral", {"MistralForCausalLM"}, family::describe_mistral},
          {"mixtral", {"MixtralForCausalLM"}, family::describe_mixtral},
          {"ministral3", {"Ministral3ForCausalLM"}, family::describe_ministral3},
          {"mistral3", {"Mistral3ForConditionalGeneration"}, family::describe_mistral3}};
}

}  // namespace everkernel
