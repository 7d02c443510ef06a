#include "runtime/model/config.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "runtime/model/files.hpp"

namespace everkernel::detail {
namespace {

constexpr int kMaxHidden = 1 << 16;
constexpr int kMaxLayers = 1024;
constexpr int kMaxHeads = 256;
constexpr int kMaxHeadDim = 256;
constexpr int kMaxFfn = 1 << 18;
constexpr int kMaxVocabulary = 1 << 22;
constexpr int kMaxContext = 1 << 24;  // A float tells no more positions apart.

// The model types whose layers are Llama's, with what transformers assumes where their config.json is silent.
struct Family {
  std::string_view model_type;
  std::string_view architecture;
  int context;
  int window;
};

constexpr std::array<Family, 3> kFamilies{{{"llama", "LlamaForCausalLM", 2048, kMaxContext},
                                           {"mistral", "MistralForCausalLM", 131072, 4096},
                                           {"qwen2", "Qwen2ForCausalLM", 32768, 4096}}};

const Family& read_family(const Field& file) {
  const Field model_type = file["model_type"];
  const auto* family = std::ranges::find(kFamilies, model_type.text(""), &Family::model_type);
  if (family == kFamilies.end()) model_type.refuse("only llama, mistral and qwen2 models are supported.");
  if (file["architectures"]) {
    for (const Field& architecture : file["architectures"].elements()) {
      const std::string name = architecture.text();
      // The first conversions of Llama spell it so.
      if (name == family->architecture || name == "LLaMAForCausalLM") continue;
      architecture.refuse(fmt::format("only {} is supported.", family->architecture));
    }
  }
  return *family;
}

int read_size(const Field& field, int most, int multiple = 1, std::optional<std::int64_t> fallback = {}) {
  const auto size = static_cast<int>(field.integer(1, most, fallback));
  if (size % multiple != 0) field.refuse(fmt::format("only multiples of {} are supported.", multiple));
  return size;
}

ModelInfo read_shape(const Field& file, const Family& family) {
  ModelInfo info{};
  info.hidden = read_size(file["hidden_size"], kMaxHidden, 8);
  info.layers = read_size(file["num_hidden_layers"], kMaxLayers);
  info.heads = read_size(file["num_attention_heads"], kMaxHeads);
  info.kv_heads = read_size(file["num_key_value_heads"], kMaxHeads, 1, info.heads);
  info.head_dim = read_size(file["head_dim"], kMaxHidden, 1, info.hidden / info.heads);
  info.ffn = read_size(file["intermediate_size"], kMaxFfn, 8);
  info.vocabulary = read_size(file["vocab_size"], kMaxVocabulary);
  info.context = read_size(file["max_position_embeddings"], kMaxContext, 1, family.context);

  if (info.heads % info.kv_heads != 0) {
    file["num_key_value_heads"].refuse(fmt::format("must divide the {} attention heads.", info.heads));
  }
  if (info.head_dim < 2 || info.head_dim > kMaxHeadDim || info.head_dim % 2 != 0 ||
      info.heads * info.head_dim % 8 != 0) {
    file["head_dim"].refuse(
        fmt::format("{} heads of size {} are not supported: the size must be even and from 2 to {}, and all heads "
                    "together a multiple of 8.",
                    info.heads, info.head_dim, kMaxHeadDim));
  }
  return info;
}

void read_turns(const Field& slow, const Field& fast, std::optional<double> slow_default,
                std::optional<double> fast_default, Rope& rope) {
  rope.slow_turns = slow.number(1e-6, 1e9, slow_default);
  rope.fast_turns = fast.number(1e-6, 1e9, fast_default);
  if (rope.fast_turns < rope.slow_turns) fast.refuse(fmt::format("must be at least {:g}.", rope.slow_turns));
}

double read_yarn_gain(const Field& parameters, double factor) {
  const auto gain = [&](double weight) { return factor <= 1 ? 1 : 0.1 * weight * std::log(factor) + 1; };
  const double above = parameters["mscale"].number(0, 100, 0);
  const double below = parameters["mscale_all_dim"].number(0, 100, 0);
  return parameters["attention_factor"].number(0.01, 100, above > 0 && below > 0 ? gain(above) / gain(below) : gain(1));
}

// transformers 4 has rope_scaling beside rope_theta, and 5 has everything in rope_parameters.
Rope read_rope(const Field& file, int context) {
  const bool old_style = file["rope_scaling"] && !file["rope_scaling"].keys().empty();
  const Field parameters = file[old_style ? "rope_scaling" : "rope_parameters"];
  const auto setting = [&](const std::string& key) { return parameters[key] ? parameters[key] : file[key]; };

  if (const Field part = setting("partial_rotary_factor"); part.number(0, 1, 1) != 1) {
    part.refuse("only RoPE over the whole head is supported.");
  }
  // A user who adds rope_scaling to a new file means to keep its theta.
  const Field theta = setting("rope_theta") ? setting("rope_theta") : file["rope_parameters"]["rope_theta"];
  Rope rope{.theta = theta.number(2, 1e30, 10000)};

  const Field kind_field = parameters[!parameters["rope_type"] && parameters["type"] ? "type" : "rope_type"];
  // Parameters for each kind of layer would otherwise pass for the default kind with no parameters.
  if (parameters["full_attention"]) parameters.refuse("RoPE settings for each kind of layer are not supported.");
  const std::string kind = kind_field.text("default");
  if (kind == "default") return rope;

  const std::string original = "original_max_position_embeddings";
  rope.original_context = read_size(file[original] ? file[original] : parameters[original], kMaxContext, 1, context);
  if (kind == "linear") {
    rope.scaling = RopeScaling::linear;
    rope.factor = parameters["factor"].number(1e-3, 1e9);
  } else if (kind == "llama3") {
    rope.scaling = RopeScaling::llama3;
    rope.factor = parameters["factor"].number(1e-3, 1e9);
    read_turns(parameters["low_freq_factor"], parameters["high_freq_factor"], {}, {}, rope);
  } else if (kind == "yarn") {
    rope.scaling = RopeScaling::yarn;
    rope.factor = parameters["factor"].number(1e-3, 1e9, context / rope.original_context);
    read_turns(parameters["beta_slow"], parameters["beta_fast"], 1, 32, rope);
    rope.whole_pairs = parameters["truncate"].flag(true);
    rope.gain = read_yarn_gain(parameters, rope.factor);
  } else {
    kind_field.refuse("only default, linear, llama3 and yarn RoPE are supported.");
  }
  return rope;
}

void refuse_binding_window(const Field& file, const Family& family, int context) {
  if (family.model_type == "qwen2" && !file["use_sliding_window"].flag(false)) return;
  const Field field = file["sliding_window"];
  const int window = read_size(field, std::numeric_limits<int>::max(), 1, field.is_present() ? context : family.window);
  if (window < context) {
    field.refuse(fmt::format(
        "a sliding window of {0} tokens in a context of {1} is not supported. Set \"max_position_embeddings\" to {0}.",
        window, context));
  }
}

void add_eos_ids(const Field& file, ModelInfo& info) {
  const Field given = file["eos_token_id"];
  if (!given) return;
  for (const Field& field : given.is_list() ? given.elements() : std::vector{given}) {
    const auto id = static_cast<std::int32_t>(field.integer(-1, std::numeric_limits<std::int32_t>::max()));
    // Cut-down models keep ids that they can never produce.
    if (id >= 0 && id < info.vocabulary && std::ranges::count(info.eos_ids, id) == 0) info.eos_ids.push_back(id);
  }
}

}  // namespace

Config read_config(const std::filesystem::path& folder) {
  const Field file = Field::read(folder / "config.json");
  const Family& family = read_family(file);
  for (const char* key : {"quantization_config", "quantization", "compression_config"}) {
    if (file[key]) file[key].refuse("quantised checkpoints are not supported. Use the model's bf16 or fp16 version.");
  }
  if (const std::string activation = file["hidden_act"].text("silu"); activation != "silu" && activation != "swish") {
    file["hidden_act"].refuse("only silu is supported.");
  }

  Config config{.info = read_shape(file, family)};
  config.rope = read_rope(file, config.info.context);
  refuse_binding_window(file, family, config.info.context);
  config.norm_epsilon = static_cast<float>(file["rms_norm_eps"].number(0, 1, 1e-6));
  config.tied = file["tie_word_embeddings"].flag(false);
  config.output_bias = family.model_type == "llama" && file["attention_bias"].flag(false);
  config.qkv_bias = family.model_type == "qwen2" || config.output_bias;
  config.mlp_bias = family.model_type == "llama" && file["mlp_bias"].flag(false);

  add_eos_ids(file, config.info);
  if (const auto more = folder / "generation_config.json"; is_present(more))
    add_eos_ids(Field::read(more), config.info);
  return config;
}

}  // namespace everkernel::detail
