#include "runtime/checkpoint/adapter.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <string_view>
#include <utility>

namespace everkernel::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPeftPrefix = "base_model.model.";
constexpr std::int64_t kMostRank = 1 << 16;

std::string short_name(std::string_view name) {
  while (true) {
    const std::string_view first = name.substr(0, name.find('.') + 1);
    if (first != "base_model." && first != "model." && first != "language_model." && first != "transformer.") break;
    name.remove_prefix(first.size());
  }
  return std::string(name);
}

/// A key of `alpha_pattern` is a regular expression for the end of a module's name. People write plain names.
bool pattern_names(const Field& patterns, const std::string& key, std::string_view module) {
  std::string plain = key;
  std::erase(plain, '\\');
  const bool from_start = plain.starts_with('^');
  if (from_start) plain.erase(0, 1);
  for (std::size_t at = key.find('\\'); at != std::string::npos; at = key.find('\\', at + 1)) {
    if (key[at + 1] != '.') plain += '*';
  }
  if (plain.find_first_of("^$*+?()[]{}|") != std::string::npos) {
    patterns[key].refuse("only names of modules are supported there, not patterns. List each module.");
  }
  return module == plain || (!from_start && module.ends_with('.' + plain));
}

}  // namespace

Field read_adapter_config(const fs::path& folder) {
  constexpr std::string_view kCure = "Merge the adapter with PEFT, if it can be, and save the result.";
  Field config = Field::read(folder / kAdapterConfig);
  if (config["peft_type"].text("") != "LORA") {
    config["peft_type"].refuse(fmt::format("only LORA is supported. {}", kCure));
  }
  for (const char* key :
       {"alora_invocation_tokens", "layer_replication", "target_parameters", "trainable_token_indices", "use_qalora",
        "use_bdlora", "arrow_config", "kasa_config", "lora_bias"}) {
    if (!config[key].is_unset()) config[key].refuse(fmt::format("that kind of LoRA is not supported. {}", kCure));
  }
  // The other ways to start, such as PiSSA's, change the model's own weights too.
  const Field start = config["init_lora_weights"];
  if (start.is_text() && start.text() != "gaussian" && start.text() != "eva" && start.text() != "orthogonal") {
    start.refuse(fmt::format("such an adapter needs other weights than its model's. {}", kCure));
  }
  return config;
}

fs::path find_base_model(const Field& config) {
  const Field base = config["base_model_name_or_path"];
  if (std::optional<fs::path> folder = find_folder(base.text(""))) return *std::move(folder);
  base.refuse(
      "that is neither a folder nor a model in the Hugging Face cache. Download the model, or load its folder with "
      "this one as the adapter.");
}

void LowRankUpdate::apply(std::span<float> weights, std::size_t first_row) const {
  const std::size_t rank = a->shape[0];
  const std::size_t columns = of_table ? b->shape[0] : a->shape[1];
  const auto a_at = [&](std::size_t k, std::size_t i) { return a->number_at(*a->type(), k * a->shape[1] + i); };
  const auto b_at = [&](std::size_t k, std::size_t i) { return b->number_at(*b->type(), i * rank + k); };
  std::vector<float> directions(rank * columns);
  for (std::size_t k = 0; k < rank; ++k) {
    for (std::size_t i = 0; i < columns; ++i) directions[k * columns + i] = of_table ? b_at(k, i) : a_at(k, i);
  }

  for (std::size_t row = first_row; !weights.empty(); ++row) {
    float* values = weights.data();
    for (std::size_t k = 0; k < rank; ++k) {
      const float amount = scale * (of_table ? a_at(k, row) : b_at(k, row));
      const float* direction = &directions[k * columns];
      for (std::size_t i = 0; i < columns; ++i) values[i] += amount * direction[i];
    }
    if (magnitudes != nullptr) {
      const double length = std::sqrt(std::inner_product(values, values + columns, values, 0.0));
      const auto factor = static_cast<float>(magnitudes->number_at(*magnitudes->type(), row) / length);
      for (std::size_t i = 0; i < columns; ++i) values[i] *= factor;
    }
    weights = weights.subspan(columns);
  }
}

Adapter::Adapter(const fs::path& folder) : file_(folder / kAdapterWeights), config_(read_adapter_config(folder)) {
  if (!is_present(file_) && is_present(folder / "adapter_model.bin"))
    refuse(folder / "adapter_model.bin", kPickleAdvice);
  mapped_ = map_tensors(folder, kAdapterWeights);
  for (const auto& entry : mapped_.tensors) {
    if (unused_.emplace(short_name(entry.first), entry.first).second) continue;
    refuse(file_, fmt::format("tensor {} is there under two names. Save the adapter again.", quote(entry.first)));
  }
}

void Adapter::replace_tensors(Tensors& tensors, bool shared) {
  for (auto& [name, tensor] : tensors) {
    std::string wanted = short_name(name);
    if (shared) wanted.insert(wanted.rfind('.') + 1, "base_layer.");
    if (const Tensor* replacement = take(wanted)) tensor = *replacement;
  }
}

bool Adapter::changes(const std::string& module) const {
  const std::string prefix = short_name(module + '.');
  const auto next = unused_.lower_bound(prefix);
  return next != unused_.end() && next->first.starts_with(prefix);
}

std::optional<LowRankUpdate> Adapter::take_update(const std::string& module, int rows, int columns) {
  const std::string prefix = short_name(module + '.');
  const bool of_table = unused_.contains(prefix + "lora_embedding_A");
  const std::string a_name = of_table ? "lora_embedding_A" : "lora_A.weight";
  const auto found = unused_.find(prefix + a_name);
  if (found == unused_.end()) return std::nullopt;
  const std::string full_name = found->second.substr(0, found->second.size() - a_name.size() - 1);

  const Tensor* a = take(prefix + a_name);
  const Tensor* b = take(prefix + (of_table ? "lora_embedding_B" : "lora_B.weight"));
  const std::int64_t rank = a->shape.empty() ? 1 : std::clamp<std::int64_t>(a->shape[0], 1, kMostRank);
  require_numbers(module, a, {rank, of_table ? rows : columns});
  require_numbers(module, b, {of_table ? columns : rows, rank});
  const Tensor* magnitudes = nullptr;
  if (const Field dora = config_["use_dora"]; dora.flag(false)) {
    if (of_table) dora.refuse("DoRA on embeddings is not supported. Merge the adapter with PEFT and save the result.");
    magnitudes = take(prefix + "lora_magnitude_vector");
    require_numbers(module, magnitudes, {rows});
  }
  return LowRankUpdate{a, b, magnitudes, of_table, scale_of(full_name, rank)};
}

void Adapter::refuse_unused(const std::vector<std::string>& ignored) const {
  for (const auto& entry : unused_) {
    const std::string& name = entry.second;
    if (std::ranges::any_of(ignored, [&](const auto& part) { return name.find(part) != std::string::npos; })) continue;
    refuse(file_, fmt::format("tensor {} has no place in the model. Check that the adapter is for it.", quote(name)));
  }
}

const Tensor* Adapter::take(const std::string& name) {
  const auto found = unused_.extract(name);
  return found.empty() ? nullptr : &mapped_.tensors.at(found.mapped());
}

void Adapter::require_numbers(const std::string& module, const Tensor* tensor,
                              const std::vector<std::int64_t>& shape) const {
  if (tensor != nullptr && tensor->type() && tensor->shape == shape) return;
  refuse(file_,
         fmt::format("the update of {} needs BF16, F16 or F32 numbers in the shape {}, but has {}. Check that the "
                     "adapter is for this model.",
                     quote(module), shape,
                     tensor == nullptr ? "none" : fmt::format("{} of {}", tensor->shape, quote(tensor->dtype))));
}

float Adapter::scale_of(const std::string& full_name, std::int64_t rank) const {
  std::string_view module = full_name;
  if (module.starts_with(kPeftPrefix)) module.remove_prefix(kPeftPrefix.size());
  Field alpha = config_["lora_alpha"];
  if (const Field patterns = config_["alpha_pattern"]; !patterns.is_unset()) {
    const std::vector<std::string> keys = patterns.keys();
    const auto key =
        std::ranges::find_if(keys, [&](const auto& each) { return pattern_names(patterns, each, module); });
    if (key != keys.end()) alpha = patterns[*key];
  }
  const auto divisor = static_cast<double>(rank);
  return static_cast<float>(alpha.number(-1e9, 1e9, 8) /
                            (config_["use_rslora"].flag(false) ? std::sqrt(divisor) : divisor));
}

}  // namespace everkernel::detail
