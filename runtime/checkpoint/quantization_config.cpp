#include "runtime/checkpoint/quantization_config.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <initializer_list>
#include <string>
#include <string_view>

namespace everkernel::detail {
namespace {

constexpr int kMaxBlockSide = 1 << 25;
constexpr std::string_view kCure = "Use the model's 16-bit version, which can be quantised while loading.";

[[noreturn]] void refuse_setting(const Field& field, std::string_view reason) {
  field.refuse(fmt::format("{}. {}", reason, kCure));
}

// The quantisers have renamed their keys over time. The first that is set, or else the first.
Field either(const Field& settings, const char* key, const char* other) {
  return !settings[key] && settings[other] ? settings[other] : settings[key];
}

std::string word(const Field& field, const std::string& fallback) {
  std::string text = field.text(fallback);
  std::ranges::transform(text, text.begin(), [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
  return text;
}

// If it is set.
void require_word(const Field& field, std::initializer_list<std::string_view> known, std::string_view reason) {
  if (field && std::ranges::count(known, word(field, "")) == 0) refuse_setting(field, reason);
}

void require_unset(const Field& field, std::string_view what) {
  if (!field.is_unset()) refuse_setting(field, fmt::format("{} not supported", what));
}

void require_4_bits(const Field& bits, std::optional<double> fallback = 4) {
  if (bits.number(0, 64, fallback) != 4) refuse_setting(bits, "only 4-bit integers and FP8 are supported");
}

// A size of -1 stands for the whole row.
void add_group(const Field& size, std::int64_t fallback, std::vector<ScaleBlock>& blocks) {
  const auto columns = static_cast<int>(size.integer(-1, kMaxBlockSide, fallback));
  if (columns > 0) blocks.push_back({1, columns});
}

ScaleBlock read_block(const Field& sides) {
  const std::vector<Field> both = sides.elements();
  if (both.size() != 2) sides.refuse("must be a list of rows and columns.");
  return {static_cast<int>(both[0].integer(1, kMaxBlockSide)), static_cast<int>(both[1].integer(1, kMaxBlockSide))};
}

// What AWQ and GPTQ have in common, since GPTQModel writes both.
void read_integer_settings(const Field& settings, QuantizationConfig& to) {
  require_4_bits(either(settings, "bits", settings["wbits"] ? "wbits" : "w_bit"));
  add_group(either(settings, "group_size", "q_group_size"), 128, to.int4_blocks);
  require_word(settings["pack_dtype"], {"int32"}, "only weights packed into int32 are supported");
  require_unset(settings["rotation"], "rotated activations are");
  require_unset(settings["adapter"], "adapters are");
  const Field exceptions = settings["dynamic"];
  if (exceptions.is_unset()) return;
  for (const std::string& modules : exceptions.keys()) {
    if (modules.starts_with("-:") || exceptions[modules].is_unset()) continue;
    require_4_bits(exceptions[modules]["bits"]);
    add_group(exceptions[modules]["group_size"], -1, to.int4_blocks);
  }
}

QuantizationConfig read_awq(const Field& settings) {
  for (const char* key : {"version", "format", "checkpoint_format"}) {
    require_word(settings[key], {"gemm"}, "only AWQ's GEMM layout is supported");
  }
  if (word(settings["backend"], "") == "llm-awq") refuse_setting(settings["backend"], "its layout is not supported");
  QuantizationConfig config{.method = Method::awq};
  read_integer_settings(settings, config);
  return config;
}

bool is_by_gptqmodel(const Field& settings) {
  const Field tools = settings["meta"]["quantizer"];
  const auto is_it = [](const Field& tool) { return word(tool, "").starts_with("gptqmodel"); };
  return tools.is_list() ? std::ranges::any_of(tools.elements(), is_it) : is_it(tools);
}

// Static groups are formed before the columns are put in order, so they stay together.
bool scatters_groups(const Field& settings) {
  const auto scatters = [&](const Field& own) {
    const auto is_on = [&](const char* key) { return !(own[key] ? own : settings)[key].is_unset(); };
    return is_on("desc_act") && !is_on("static_groups");
  };
  const Field exceptions = settings["dynamic"];
  if (scatters(settings)) return true;
  return !exceptions.is_unset() && std::ranges::any_of(exceptions.keys(), [&](const std::string& modules) {
    return !modules.starts_with("-:") && !exceptions[modules].is_unset() && scatters(exceptions[modules]);
  });
}

// Optimum and GPTQModel leave the settings in two files, and either may be the one that tells the version.
QuantizationConfig read_gptq(const std::vector<Field>& files) {
  QuantizationConfig config{.method = Method::gptq, .zero_shift = ZeroShift::wraps};
  std::string version;
  for (const Field& settings : files) {
    read_integer_settings(settings, config);
    require_unset(settings["is_marlin_format"], "Marlin's layout is");
    const Field format = either(settings, "checkpoint_format", "format");
    require_word(format, {"gptq", "gptq_v2"}, "only the gptq and gptq_v2 layouts are supported");
    if (format && !version.empty() && word(format, "") != version) {
      format.refuse(fmt::format("config.json says {}. Correct the one that is wrong.", version));
    }
    version = word(format, version);
    if (is_by_gptqmodel(settings)) config.zero_shift = ZeroShift::borrows;
    config.scatters_groups |= scatters_groups(settings);
  }
  if (version == "gptq_v2") config.zero_shift = ZeroShift::none;
  return config;
}

QuantizationConfig read_fp8(const Field& settings) {
  require_word(settings["fmt"], {"e4m3"}, "only e4m3 is supported");
  // GPTQModel's FP8 has the usual names for scales that mean the opposite.
  require_unset(settings["weight_scale_semantics"], "scales that divide are");
  const Field block = settings["weight_block_size"];
  return {.method = Method::fp8, .fp8_blocks = {block ? read_block(block) : ScaleBlock{128, 128}}};
}

void require_compressed_format(const Field& format) {
  require_word(format,
               {"pack-quantized", "float-quantized", "naive-quantized", "nvfp4-pack-quantized", "mixed-precision"},
               "only the pack-quantized, float-quantized and nvfp4-pack-quantized layouts are supported");
}

void require_nvfp4_blocks(const Field& size) {
  if (size.number(-1, kMaxBlockSide, 16) != 16) refuse_setting(size, "NVFP4 has groups of 16");
}

bool is_nvfp4(const Field& weights) {
  return word(weights["type"], "int") == "float" && weights["num_bits"].number(0, 64, 8) == 4 &&
         word(weights["strategy"], "") == "tensor_group";
}

void read_config_group(const Field& group, QuantizationConfig& to) {
  require_compressed_format(group["format"]);
  require_unset(group["output_activations"], "quantised outputs are");
  const Field weights = group["weights"];
  if (!weights) return;
  require_unset(weights["dynamic"], "weights that are quantised at each use are");
  const bool symmetric = weights["symmetric"].flag(true);
  if (is_nvfp4(weights)) {
    if (!symmetric) refuse_setting(weights["symmetric"], "NVFP4 with zero points is not supported");
    return require_nvfp4_blocks(weights["group_size"]);
  }
  require_word(weights["type"], {"int", "float"}, "only 4-bit integers, FP8 and NVFP4 are supported");
  require_word(weights["strategy"], {"tensor", "channel", "group", "block"},
               "only scales for a tensor, channel, group or block are supported");

  const bool is_fp8 = word(weights["type"], "int") == "float";
  if (is_fp8) {
    if (weights["num_bits"].number(0, 64, 8) != 8)
      refuse_setting(weights["num_bits"], "only 8-bit floats and NVFP4 are supported");
    if (!symmetric) refuse_setting(weights["symmetric"], "FP8 with zero points is not supported");
  } else {
    require_4_bits(weights["num_bits"], 8);
    to.may_lack_zeros |= symmetric;
  }
  std::vector<ScaleBlock>& blocks = is_fp8 ? to.fp8_blocks : to.int4_blocks;
  add_group(weights["group_size"], -1, blocks);
  if (weights["block_structure"]) blocks.push_back(read_block(weights["block_structure"]));
}

QuantizationConfig read_compressed_tensors(const Field& outer) {
  if (const Field sparsity = outer["sparsity_config"]; !sparsity.is_unset()) {
    // Pruned weights that are stored with their zeros are ordinary weights.
    if (word(sparsity["format"], "") != "dense") refuse_setting(sparsity["format"], "sparse layouts are not supported");
  }
  require_unset(outer["transform_config"], "transformed weights are");
  const Field settings = outer["quantization_config"] ? outer["quantization_config"] : outer;
  require_unset(settings["kv_cache_scheme"], "a checkpoint's own KV cache scales are");
  require_unset(settings["moe_sparsity_config"], "sparse experts are");

  QuantizationConfig config{.method = Method::compressed_tensors};
  const Field groups = settings["config_groups"];
  if (groups.is_unset()) return config;
  require_compressed_format(settings["format"]);
  for (const std::string& name : groups.keys()) read_config_group(groups[name], config);
  return config;
}

void require_modelopt_algorithm(const Field& settings) {
  const Field name = settings["quant_algo"];
  const std::string algorithm = word(name, "");
  if (algorithm == "nvfp4" || algorithm == "w4a16_nvfp4") return require_nvfp4_blocks(settings["group_size"]);
  if (algorithm != "fp8") refuse_setting(name, "of ModelOpt's formats only NVFP4, W4A16_NVFP4 and FP8 are supported");
}

// Its settings for the KV cache are passed over, like those for activations: the weights do not depend on them.
QuantizationConfig read_modelopt(const Field& outer) {
  const Field settings = outer["quantization"] ? outer["quantization"] : outer;
  if (word(settings["quant_algo"], "") != "mixed_precision") {
    require_modelopt_algorithm(settings);
  } else if (const Field layers = settings["quantized_layers"]) {
    for (const std::string& module : layers.keys()) require_modelopt_algorithm(layers[module]);
  }
  return {.method = Method::modelopt};
}

// Files from before transformers took up a quantiser do not name it.
std::string method_of(const Field& settings) {
  if (const Field method = either(settings, "quant_method", "method")) return word(method, "");
  if (settings["quant_algo"] || settings["quantization"]["quant_algo"]) return "modelopt";
  if (settings["config_groups"] || settings["sparsity_config"]) return "compressed-tensors";
  if (settings["w_bit"] || settings["zero_point"]) return "awq";
  return settings["desc_act"] || settings["damp_percent"] || settings["sym"] ? "gptq" : "";
}

Field settings_in(const Field& config) {
  for (const char* key : {"quantization_config", "compression_config", "quantization"}) {
    if (!config[key].is_unset()) return config[key];
  }
  return config["text_config"]["quantization_config"];
}

}  // namespace

QuantizationConfig parse_quantization_config(const Field& config, const std::optional<Field>& beside) {
  std::vector<Field> files;
  if (const Field inside = settings_in(config); !inside.is_unset()) files.push_back(inside);
  if (beside && !beside->is_unset()) files.push_back(*beside);
  if (files.empty()) return {};

  const Field& settings = files.front();
  const std::string method = method_of(settings);
  if (method == "compressed-tensors" || method == "sparseml") return read_compressed_tensors(settings);
  if (method.starts_with("modelopt")) return read_modelopt(settings);
  require_unset(settings["kv_cache_scheme"], "a checkpoint's own KV cache scales are");
  if (method == "awq") return read_awq(settings);
  if (method == "gptq") return read_gptq(files);
  if (method == "fp8" || method == "fbgemm_fp8") return read_fp8(settings);
  if (method == "mxfp4") return {.method = Method::mxfp4};
  refuse_setting(either(settings, "quant_method", "method"),
                 "only awq, gptq, compressed-tensors, fp8, fbgemm_fp8, mxfp4 and modelopt are supported");
}

QuantizationConfig read_quantization_config(const Field& config, const std::filesystem::path& folder) {
  if (const auto file = folder / "hf_quant_config.json"; is_present(file) && settings_in(config).is_unset()) {
    return read_modelopt(Field::read(file));
  }
  for (const char* name : {"quantize_config.json", "quant_config.json", "quantization_config.json"}) {
    if (is_present(folder / name)) return parse_quantization_config(config, Field::read(folder / name));
  }
  return parse_quantization_config(config, std::nullopt);
}

}  // namespace everkernel::detail
