// The shapes of well-known models, for benchmarks and trials that need no download.
#include <array>

#include "runtime/model/config.hpp"

namespace everkernel {
namespace detail {
namespace {

struct Preset {
  std::string_view name;
  int hidden, layers, heads, kv_heads, head_dim, ffn, vocabulary, context;
  bool tied;
  bool qkv_bias;
  float norm_epsilon;
  Rope rope;
};

constexpr Rope llama3_rope(double factor) {
  return {.theta = 5e5,
          .scaling = RopeScaling::llama3,
          .factor = factor,
          .original_context = 8192,
          .slow_turns = 1,
          .fast_turns = 4};
}

constexpr std::array<Preset, 6> kPresets{{
    {"smollm2-135m", 576, 30, 9, 3, 64, 1536, 49152, 8192, true, false, 1e-5F, {.theta = 1e5}},
    {"qwen2.5-0.5b", 896, 24, 14, 2, 64, 4864, 151936, 32768, true, true, 1e-6F, {.theta = 1e6}},
    {"qwen3-0.6b", 1024, 28, 16, 8, 128, 3072, 151936, 40960, true, false, 1e-6F, {.theta = 1e6}},
    {"llama-3.2-1b", 2048, 16, 32, 8, 64, 8192, 128256, 131072, true, false, 1e-5F, llama3_rope(32)},
    {"llama-3.1-8b", 4096, 32, 32, 8, 128, 14336, 128256, 131072, false, false, 1e-5F, llama3_rope(8)},
    {"qwen3-8b", 4096, 36, 32, 8, 128, 12288, 151936, 40960, false, false, 1e-6F, {.theta = 1e6}},
}};

}  // namespace

std::optional<Config> find_preset(const std::string& name) {
  for (const Preset& preset : kPresets) {
    if (preset.name != name) continue;
    return Config{.info = {.name = name,
                           .random_weights = true,
                           .type = DataType::bf16,
                           .hidden = preset.hidden,
                           .layers = preset.layers,
                           .heads = preset.heads,
                           .kv_heads = preset.kv_heads,
                           .head_dim = preset.head_dim,
                           .ffn = preset.ffn,
                           .vocabulary = preset.vocabulary,
                           .context = preset.context},
                  .rope = preset.rope,
                  .norm_epsilon = preset.norm_epsilon,
                  .tied = preset.tied,
                  .qkv_bias = preset.qkv_bias};
  }
  return std::nullopt;
}

}  // namespace detail

std::vector<std::string> Model::presets() {
  std::vector<std::string> names;
  names.reserve(detail::kPresets.size());
  for (const detail::Preset& preset : detail::kPresets) names.emplace_back(preset.name);
  return names;
}

}  // namespace everkernel
