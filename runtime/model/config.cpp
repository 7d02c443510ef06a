#include "runtime/model/config.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <iterator>
#include <limits>

#include "runtime/model/families/families.hpp"

namespace everkernel::detail {
namespace {

Family choose_family(const Field& file, std::span<const Family> given) {
  std::vector<Family> families(given.begin(), given.end());
  std::ranges::copy(built_in_families(), std::back_inserter(families));
  const Field model_type = file["model_type"];
  const auto chosen = std::ranges::find(families, model_type.text(""), &Family::model_type);
  if (!model_type || chosen == families.end()) {
    std::vector<std::string> known(families.size());
    std::ranges::transform(families, known.begin(), &Family::model_type);
    model_type.refuse(fmt::format("only these are supported: {}.", fmt::join(known, ", ")));
  }
  if (!chosen->describe) throw InvalidArgument(fmt::format("The family {} has no `describe`.", chosen->model_type));
  return *chosen;
}

// transformers goes by `model_type`, so a class matters only if it tells that the model was trained for another job.
void check_class(const Field& names, const Family& family) {
  if (names.is_unset()) return;
  const auto may_generate = [&](const Field& field) {
    const std::string name = field.text();
    return name.find("For") == std::string::npos || name.ends_with("ForCausalLM") ||
           name.ends_with("ForConditionalGeneration") || std::ranges::count(family.architectures, name) > 0;
  };
  if (std::ranges::none_of(names.elements(), may_generate)) names.refuse("only models that generate text can run.");
}

// A layer may repeat the model's settings. transformers runs the parts that "skip" lists all the same.
void check_layer_settings(const Field& layer, const Field& config) {
  for (const std::string& key : layer.keys()) {
    if (key != "skip" && !layer[key].equals(config[key])) layer[key].refuse("all layers must have the same settings.");
  }
}

// transformers applies these to every family.
void check_common_settings(const Field& config, const Family& family) {
  if (!config["is_causal"].flag(true)) config["is_causal"].refuse("only causal attention is supported.");
  if (const Field others = config["configuration_files"]; !others.is_unset()) {
    others.refuse("only config.json is read. Copy the newest of those files over it, without this setting.");
  }
  if (family.reads_layer_settings) return;
  if (const Field shared = config["num_kv_shared_layers"]; shared.number(-1e9, 1e9, 0) > 0) {
    shared.refuse("layers that share their keys and values are not supported in this family.");
  }
  const Field layers = config["per_layer_config"];
  if (layers.is_unset()) return;
  for (const std::string& index : layers.keys()) check_layer_settings(layers[index], config);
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

Config describe_model(const Field& file, std::span<const Family> families, const family::HasTensor& has_tensor) {
  const Family family = choose_family(file, families);
  check_class(file["architectures"], family);
  check_common_settings(file, family);
  check_common_settings(file["text_config"], family);
  const family::HasTensor has_none = [](const std::string&) { return false; };
  Config config{.architecture = family.describe(family::Setting(file), has_tensor ? has_tensor : has_none),
                .model_type = family.model_type,
                .dtype = file[file["dtype"] ? "dtype" : "torch_dtype"].text(""),
                .file = file};
  declare_model(config);
  return config;
}

Config read_config(const std::filesystem::path& folder, std::span<const Family> families,
                   const family::HasTensor& has_tensor) {
  const Field file = Field::read(folder / "config.json");
  Config config = describe_model(file, families, has_tensor);
  add_eos_ids(file, config.info);
  add_eos_ids(file["text_config"], config.info);
  if (const auto more = folder / "generation_config.json"; is_present(more)) {
    add_eos_ids(Field::read(more), config.info);
  }
  return config;
}

}  // namespace everkernel::detail
