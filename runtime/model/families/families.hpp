// The built-in families. They are built on the public interface alone, as a user's is.
#pragma once

#include <everkernel/family.hpp>

#include <functional>
#include <string>
#include <vector>

namespace everkernel::detail {

/// What a family that starts from Llama takes where its config is silent.
struct LlamaDefaults {
  family::Shape shape{};
  double norm_epsilon = 1e-6;
  double rope_theta = 10000;
  bool tied = false;
  bool has_rope = true;  ///< Otherwise the family reads it itself.
};

/// describe_llama for a family that does not read `attention_bias` and `mlp_bias`, whatever they hold.
family::Architecture describe_unbiased_llama(const family::Setting& config, const LlamaDefaults& defaults,
                                             const std::string& prefix = "model.");

void read_attention_bias(const family::Setting& config, family::Architecture& model);
void read_mlp_bias(const family::Setting& config, family::Architecture& model);

/// Qwen3's norms on queries and keys, and its `attention_bias`.
void add_qwen3_attention(const family::Setting& config, family::Architecture& model, const std::string& prefix);

/// The window that `use_sliding_window` turns on, or 0.
int read_qwen_window(const family::Setting& config);

/// Gives that window to the layers that `layer_types` lists, or else to those for which `fallback` holds.
void set_qwen_windows(const family::Setting& config, family::Architecture& model,
                      const std::function<bool(int layer)>& fallback);

/// Like read_rope, for a family that applies `partial_rotary_factor` to every kind of RoPE.
family::Rope read_partial_rope(const family::Setting& config, const family::Shape& shape, double usual_part);

/// A Qwen3.5 in which every layer has attention.
family::Architecture describe_qwen3_5_attention(const family::Setting& text, const std::string& prefix,
                                                bool has_experts, const family::HasTensor& has_tensor);

/// As "model.layers.3.".
std::string layer_prefix(std::size_t layer, const std::string& prefix = "model.");

/// Gives the attention of each layer that slides this window.
void set_windows(family::Architecture& model, const std::vector<bool>& sliding, int window);

/// For a family whose layers all slide, or none if `window` is 0, whatever `layer_types` lists.
void set_one_window(const family::Setting& config, family::Architecture& model, int window);

/// For a family without a window. transformers would apply one to its cache, though not to a prompt.
void refuse_windows(const family::Setting& config, const family::Shape& shape);

/// Where a multimodal checkpoint has its text model. Its tensors are named after transformers' modules, which have
/// moved.
struct TextModelNames {
  explicit TextModelNames(const family::HasTensor& has_tensor);

  /// Names the head, and passes over the other models' tensors.
  void complete(family::Architecture& model) const;

  std::string prefix;
};

std::vector<Family> gemma_families();
std::vector<Family> gemma4_families();
std::vector<Family> gpt2_families();
std::vector<Family> gpt_oss_families();
std::vector<Family> granite_families();
std::vector<Family> lfm2_families();
std::vector<Family> llama_families();
std::vector<Family> mistral_families();
std::vector<Family> olmo_families();
std::vector<Family> phi_families();
std::vector<Family> qwen_families();
std::vector<Family> qwen_moe_families();
std::vector<Family> qwen3_5_families();
std::vector<Family> smollm_families();

inline std::vector<Family> built_in_families() {
  std::vector<Family> all;
  for (const auto some : {llama_families, mistral_families, qwen_families, qwen_moe_families, qwen3_5_families,
                          gemma_families, gemma4_families, phi_families, smollm_families, olmo_families,
                          granite_families, lfm2_families, gpt2_families, gpt_oss_families}) {
    for (const Family& family : some()) all.push_back(family);
  }
  return all;
}

}  // namespace everkernel::detail
