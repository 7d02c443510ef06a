// The configs of well-known models, for benchmarks and trials that need no download.
#include <fmt/core.h>

#include <array>

#include "runtime/checkpoint/files.hpp"
#include "runtime/model/config.hpp"

namespace everkernel::detail {
namespace {

struct Preset {
  std::string_view name;
  std::string_view model_type;
  family::Shape shape;
  bool tied;
  double norm_epsilon;
  double rope_theta;
  int llama3_factor = 1;
  std::string_view more{};  // Further members of the config, each with its comma.
  std::optional<Quantization> expert_format{};
};

constexpr std::array<Preset, 12> kPresets{{
    {"smollm2-135m", "llama", {576, 30, 9, 3, 64, 1536, 49152, 8192}, true, 1e-5, 1e5},
    {"qwen2.5-0.5b", "qwen2", {896, 24, 14, 2, 64, 4864, 151936, 32768}, true, 1e-6, 1e6},
    {"qwen3-0.6b", "qwen3", {1024, 28, 16, 8, 128, 3072, 151936, 40960}, true, 1e-6, 1e6},
    {"llama-3.2-1b", "llama", {2048, 16, 32, 8, 64, 8192, 128256, 131072}, true, 1e-5, 5e5, 32},
    {"llama-3.1-8b", "llama", {4096, 32, 32, 8, 128, 14336, 128256, 131072}, false, 1e-5, 5e5, 8},
    {"qwen3-8b", "qwen3", {4096, 36, 32, 8, 128, 12288, 151936, 40960}, false, 1e-6, 1e6},
    {"qwen3-30b-a3b",
     "qwen3_moe",
     {2048, 48, 32, 4, 128, 6144, 151936, 40960},
     false,
     1e-6,
     1e6,
     1,
     R"("num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": true,)"},
    {"qwen3.5-0.8b",
     "qwen3_5_text",
     {1024, 24, 8, 2, 256, 3584, 248320, 262144},
     true,
     1e-6,
     1e7,
     1,
     R"("linear_num_value_heads": 16,)"},
    {"qwen3.5-9b", "qwen3_5_text", {4096, 32, 16, 4, 256, 12288, 248320, 262144}, false, 1e-6, 1e7},
    {"qwen3.5-35b-a3b", "qwen3_5_moe_text", {2048, 40, 16, 2, 256, 512, 248320, 262144}, false, 1e-6, 1e7},
    {"gpt-oss-20b",
     "gpt_oss",
     {2880, 24, 64, 8, 64, 2880, 201088, 131072},
     false,
     1e-5,
     1.5e5,
     1,
     R"("num_local_experts": 32, "rope_scaling": {"rope_type": "default"},)",
     Quantization::mxfp4},
    {"gemma-4-26b-a4b",
     "gemma4_text",
     {2816, 30, 16, 8, 256, 2112, 262144, 262144},
     true,
     1e-6,
     1e6,
     1,
     R"("enable_moe_block": true, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704,
        "attention_k_eq_v": true, "num_global_key_value_heads": 2, "sliding_window": 1024,
        "hidden_size_per_layer_input": 0, "final_logit_softcapping": 30,)"},
}};

/// With its comma.
std::string llama3_scaling(int factor) {
  if (factor == 1) return "";
  return fmt::format(R"("rope_scaling": {{"rope_type": "llama3", "factor": {}, "low_freq_factor": 1,
                                          "high_freq_factor": 4, "original_max_position_embeddings": 8192}},)",
                     factor);
}

std::string config_json(const Preset& preset) {
  const family::Shape& shape = preset.shape;
  return fmt::format(
      R"({{{} {} "model_type": "{}", "hidden_size": {}, "num_hidden_layers": {}, "num_attention_heads": {},
           "num_key_value_heads": {}, "head_dim": {}, "intermediate_size": {}, "vocab_size": {},
           "max_position_embeddings": {}, "tie_word_embeddings": {}, "rms_norm_eps": {}, "rope_theta": {}}})",
      preset.more, llama3_scaling(preset.llama3_factor), preset.model_type, shape.hidden, shape.layers, shape.heads,
      shape.kv_heads, shape.head_dim, shape.ffn, shape.vocabulary, shape.context, preset.tied, preset.norm_epsilon,
      preset.rope_theta);
}

}  // namespace

std::optional<Config> find_preset(const std::string& name) {
  for (const Preset& preset : kPresets) {
    if (preset.name != name) continue;
    Config config = describe_model(Field::parse(name, config_json(preset)));
    config.info.name = name;
    config.expert_format = preset.expert_format;
    config.info.random_weights = true;
    return config;
  }
  return std::nullopt;
}

std::vector<std::string> preset_names() {
  std::vector<std::string> names;
  names.reserve(kPresets.size());
  for (const Preset& preset : kPresets) names.emplace_back(preset.name);
  return names;
}

}  // namespace everkernel::detail
