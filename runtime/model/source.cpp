#include "runtime/model/source.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <optional>
#include <system_error>

#include "kernels/gemm/layout.hpp"
#include "runtime/checkpoint/files.hpp"
#include "runtime/model/batches.hpp"
#include "runtime/model/drafters/drafters.hpp"
#include "runtime/model/formats.hpp"
#include "runtime/model/step_reads.hpp"

namespace everkernel::detail {
namespace {

namespace fs = std::filesystem;

// As in transformers, tied tensors may be stored under either name, and two that differ are not tied after all.
void settle_tie(Config& config, Tensors& tensors) {
  const family::Architecture& model = config.architecture;
  if (!model.tied || model.head == model.embeddings) return;
  const auto head = tensors.find(model.head + ".weight");
  if (is_quantized(tensors, model.head) || (head != tensors.end() && is_quantized(tensors, model.embeddings))) {
    untie_head(config);
  } else if (head != tensors.end()) {
    const Tensor& embeddings = tensors.try_emplace(model.embeddings + ".weight", head->second).first->second;
    if (embeddings.bytes != head->second.bytes) return untie_head(config);
    tensors.erase(head);
  }
}

// PEFT wraps a module, not its parameter, so an adapter that changes the embeddings or the head parts the two.
void replace_by_adapter(Config& config, Tensors& tensors, Adapter& adapter) {
  const family::Architecture& model = config.architecture;
  adapter.replace_tensors(tensors, true);
  const auto table = tensors.find(model.embeddings + ".weight");
  if (model.tied && table != tensors.end() && (adapter.changes(model.embeddings) || adapter.changes(model.head))) {
    tensors.emplace(model.head + ".weight", table->second);
    untie_head(config);
    adapter.replace_tensors(tensors, true);
  }
  adapter.replace_tensors(tensors, false);
}

bool has_plain_weights(const Tensors& tensors, const Inventory& inventory) {
  const auto is_plain = [&](const MatrixPart& part) {
    const auto weight = tensors.find(part.name + ".weight");
    return weight != tensors.end() && weight->second.type().has_value();
  };
  return std::ranges::all_of(inventory.matrices, [&](const DeclaredMatrix& matrix) {
    return matrix.in_one_tensor || std::ranges::all_of(matrix.parts, is_plain);
  });
}

MatrixSource read_part(TensorReader& reader, Adapter* adapter, const DeclaredMatrix& matrix, const MatrixPart& part) {
  if (matrix.in_one_tensor) {
    StoredMatrix stored =
        reader.member(part.name, part.member, matrix.members, matrix.rows, matrix.columns, part.transposed);
    if (part.interleaved) stored.take_alternate_rows(part.first_row == 0 ? 0 : 1);
    return {std::move(stored)};
  }
  return {reader.matrix(part.name, part.rows, matrix.columns, part.transposed),
          adapter != nullptr ? adapter->take_update(part.name, part.rows, matrix.columns) : std::nullopt};
}

// A base model's class saves its tensors without the prefix, and transformers adds that when it loads them.
void add_missing_prefix(const family::Architecture& model, Tensors& tensors) {
  const std::string prefix = model.embeddings.substr(0, model.embeddings.find('.') + 1);
  const std::string table = model.embeddings + ".weight";
  if (tensors.contains(table) || !tensors.contains(table.substr(prefix.size()))) return;
  Tensors renamed;
  for (auto& [name, tensor] : tensors) {
    renamed.emplace(name.starts_with(model.head + '.') ? name : prefix + name, std::move(tensor));
  }
  tensors = std::move(renamed);
}

ModelSource open_folder(const fs::path& folder, const std::string& given_adapter, const LoadOptions& options) {
  const auto [file, mapped] = map_folder(folder);
  Tensors& tensors = mapped->tensors;
  if (find_drafter_family(options, false, file, tensor_test(*mapped))) {
    refuse(folder, "this is a drafter, which cannot run by itself. Load its target, and give this as the draft.");
  }
  Config config = read_config(folder, options.families, tensor_test(*mapped));
  config.info.name = name_of(folder);
  if (config.dtype.empty()) config.dtype = mapped->dtype;
  add_missing_prefix(config.architecture, tensors);
  settle_tie(config, tensors);
  std::unique_ptr<Adapter> adapter;
  if (const std::optional<fs::path> chosen = choose_adapter(folder, given_adapter)) {
    adapter = std::make_unique<Adapter>(*chosen);
    replace_by_adapter(config, tensors, *adapter);
    config.info.name = name_of(*chosen);
  }
  auto matrices = read_tensors(folder, file, config, *mapped, adapter.get());
  return {std::move(config), mapped, std::move(adapter), std::move(matrices), folder};
}

ModelSource open_model_or_adapter(const fs::path& folder, const LoadOptions& options) {
  if (!holds_only_adapter(folder)) return open_folder(folder, options.adapter, options);
  const fs::path adapter = choose_adapter(folder, options.adapter).value_or(folder);
  return open_folder(find_base_model(read_adapter_config(adapter)), adapter.string(), options);
}

std::size_t count_parameters(const Inventory& inventory) {
  std::size_t count = 0;
  for (const DeclaredMatrix& matrix : inventory.matrices) {
    count += std::size_t{1} * matrix.members * matrix.rows * matrix.columns;
  }
  for (const DeclaredVector& vector : inventory.vectors) count += vector.parts.empty() ? 0 : vector.size;
  return count;
}

void count_experts(const Inventory& inventory, ModelInfo& info) {
  for (const DeclaredMatrix& matrix : inventory.matrices) {
    if (matrix.tally.index < 0) continue;
    info.experts = std::max(info.experts, matrix.members);
    info.expert_choices = std::max(info.expert_choices, inventory.tallies[matrix.tally.index]);
    info.expert_parameters += std::size_t{1} * matrix.members * matrix.rows * matrix.columns;
  }
}

void count_bytes(Config& config) {
  ModelInfo& info = config.info;
  info.parameters = count_parameters(config.inventory);
  count_experts(config.inventory, info);
  const Inventory& inventory = config.inventory;
  info.weight_bytes = plan_batches(inventory, info.type).most_bytes;
  info.step_weight_bytes = count_step_bytes(config, place_weights(inventory, info.type));
  for (const family::PagedKv& kv : inventory.pages) {
    info.kv_bytes_per_token += 2 * size_of(info.type) * kv.kv_heads * kv.head_dim;
  }
}

ModelSource blank_source(Config config, const LoadOptions& options) {
  if (!options.adapter.empty()) throw InvalidArgument("A preset has random weights, so it takes no adapter.");
  MatrixSources matrices = blank_matrices(config.inventory);
  return {std::move(config), nullptr, nullptr, std::move(matrices)};
}

}  // namespace

MappedFolder map_folder(const fs::path& folder) {
  const Names files = file_names_in(folder);
  const Field file = read_config_file(folder, files);
  const std::optional<std::string> weights = choose_weights(folder, file, files);
  if (!weights) refuse_lack_of_weights(folder, files);
  return {file, std::make_shared<MappedTensors>(map_tensors(folder, *weights))};
}

family::HasTensor tensor_test(const MappedTensors& mapped) {
  return [&tensors = mapped.tensors](const std::string& name) {
    constexpr std::string_view kWeight = ".weight";
    return tensors.contains(name) ||
           (name.ends_with(kWeight) && is_quantized(tensors, name.substr(0, name.size() - kWeight.size())));
  };
}

MatrixSources read_tensors(const fs::path& folder, const Field& file, const Config& config, const MappedTensors& mapped,
                           Adapter* adapter) {
  const Inventory& inventory = config.inventory;
  // A quantiser's own file says nothing about plain weights that were saved over its output.
  TensorReader reader(folder, mapped.tensors,
                      has_plain_weights(mapped.tensors, inventory) ? parse_quantization_config(file, std::nullopt)
                                                                   : read_quantization_config(file, folder));
  MatrixSources matrices;
  for (const DeclaredMatrix& matrix : inventory.matrices) {
    std::vector<MatrixSource>& parts = matrices.emplace_back();
    for (const MatrixPart& part : matrix.parts) parts.push_back(read_part(reader, adapter, matrix, part));
  }
  for (const DeclaredVector& vector : inventory.vectors) {
    for (const family::StoredVector& part : vector.parts) reader.vector(part.tensor, part.shape);
  }

  // A bias, norm, scale or layer that the config is silent about would be left out of the sums without a word.
  for (const auto& [name, tensor] : mapped.tensors) {
    if (reader.has_used(name) || mapped.unlisted.contains(name) || !belongs_to_model(config, name)) continue;
    refuse(folder, fmt::format("tensor {} has no place in the model that config.json describes. Check that they "
                               "belong together.",
                               quote(name)));
  }
  if (adapter != nullptr) adapter->refuse_unused(config.architecture.ignored_tensors);
  return matrices;
}

MatrixSources blank_matrices(const Inventory& inventory) {
  MatrixSources matrices;
  for (const DeclaredMatrix& matrix : inventory.matrices) {
    std::vector<MatrixSource>& parts = matrices.emplace_back();
    for (const MatrixPart& part : matrix.parts) parts.push_back({{.rows = part.rows, .columns = matrix.columns}});
  }
  return matrices;
}

ModelSource with_formats(ModelSource source, const LoadOptions& options) {
  choose_formats(source, options);
  count_bytes(source.config);
  return source;
}

ModelSource open_source(const std::string& source, const LoadOptions& options) {
  require_format("LoadOptions::quantize", options.quantize);
  if (options.dtype && options.dtype != DataType::bf16 && options.dtype != DataType::fp16) {
    throw InvalidArgument("LoadOptions::dtype must be bf16 or fp16.");
  }
  ModelSource model = with_formats(open_model(source, options), options);
  attach_drafter(model, options);
  return model;
}

ModelSource open_model(const std::string& source, const LoadOptions& options) {
  std::error_code error;
  const fs::file_status status = fs::status(source, error);
  if (fs::is_directory(status)) return open_model_or_adapter(find_snapshot(source), options);
  if (std::optional<Config> preset = find_preset(source)) return blank_source(*std::move(preset), options);
  if (fs::exists(status)) refuse_lone_file(source);
  if (!fs::status_known(status)) refuse(source, fmt::format("the folder cannot be read ({}).", error.message()));
  if (const std::optional<fs::path> cached = find_folder(source)) return open_model_or_adapter(*cached, options);
  throw CheckpointError(
      fmt::format("There is no folder or preset named \"{}\", and no such model in the Hugging Face cache, which "
                  "`hf download` fills. The presets are {}.",
                  source, fmt::join(Model::presets(), ", ")));
}

// transformers applies an adapter that lies beside a model, so passing over it would run another model.
std::optional<fs::path> choose_adapter(const fs::path& folder, const std::string& given) {
  const bool has_own = is_present(folder / kAdapterConfig);
  if (given.empty()) return has_own ? std::optional(folder) : std::nullopt;
  fs::path chosen = find_snapshot(given);
  std::error_code ignored;
  if (!is_present(chosen / kAdapterConfig))
    refuse(chosen, "there is no adapter_config.json. Give an adapter's folder.");
  if (has_own && !fs::equivalent(folder, chosen, ignored)) {
    refuse(folder / kAdapterConfig,
           "this model has an adapter already, and only one can be merged. Move this file away to use the other.");
  }
  return chosen;
}

bool holds_only_adapter(const fs::path& folder) {
  return is_present(folder / kAdapterConfig) && !is_present(folder / "config.json");
}

}  // namespace everkernel::detail
