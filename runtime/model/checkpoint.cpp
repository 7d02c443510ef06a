#include "runtime/model/checkpoint.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "runtime/model/files.hpp"
#include "runtime/model/weights.hpp"

namespace everkernel::detail {
namespace {

namespace fs = std::filesystem;

// In the Hugging Face cache a model is in models--<owner>--<name>/snapshots/<hash>.
std::string name_of(const fs::path& given) {
  std::error_code ignored;
  fs::path folder = fs::absolute(given, ignored).lexically_normal();
  if (!folder.has_filename()) folder = folder.parent_path();
  const std::string cached = folder.parent_path().parent_path().filename().string();
  if (folder.parent_path().filename() == "snapshots" && cached.starts_with("models--")) {
    return cached.substr(cached.rfind("--") + 2);
  }
  return folder.filename().string();
}

// As in transformers, tied tensors may be stored under either name, and two that differ are not tied after all.
void settle_tie(Checkpoint& checkpoint) {
  Tensors& tensors = checkpoint.tensors;
  family::Architecture& model = checkpoint.config.architecture;
  const auto head = tensors.find(model.head + ".weight");
  if (!model.tied || model.head == model.embeddings || head == tensors.end()) return;
  const Tensor& embeddings = tensors.try_emplace(model.embeddings + ".weight", head->second).first->second;
  model.tied = embeddings.bytes == head->second.bytes;
  if (model.tied) tensors.erase(head);
}

void check_tensors(const fs::path& folder, const Checkpoint& checkpoint, const Layout& layout) {
  const Tensors& tensors = checkpoint.tensors;
  std::set<std::string_view> used;
  const auto require = [&](const std::string& name, const std::vector<std::int64_t>& shape) {
    const auto found = tensors.find(name);
    if (found == tensors.end()) {
      refuse(folder,
             fmt::format("tensor {} is missing. Check that config.json belongs to these weights.", quote(name)));
    }
    const Tensor& tensor = found->second;
    if (!tensor.supported) {
      refuse(folder, fmt::format("tensor {} is of type {}, but only BF16, F16 and F32 are supported.", quote(name),
                                 quote(tensor.dtype)));
    }
    if (tensor.shape != shape) {
      refuse(folder, fmt::format("tensor {} has the shape {}, but config.json calls for {}. Check that they belong "
                                 "together.",
                                 quote(name), tensor.shape, shape));
    }
    used.insert(name);
  };
  for (const MatrixSlot& slot : layout.matrices) require(slot.tensor, {slot.rows, slot.matrix.columns});
  for (const VectorSlot& slot : layout.vectors) require(slot.tensor, {slot.size});

  // A bias, norm or layer that the config is silent about would be left out of the sums without a word.
  for (const auto& [name, tensor] : tensors) {
    if (!used.contains(name) && belongs_to_model(checkpoint.config, name)) {
      refuse(folder, fmt::format("tensor {} has no place in the model that config.json describes. Check that they "
                                 "belong together.",
                                 quote(name)));
    }
  }
}

Checkpoint open_folder(const fs::path& folder, const LoadOptions& options) {
  if (!is_present(folder / "config.json")) {
    refuse(folder, "there is no config.json. Give the folder that holds it and the model's safetensors files.");
  }
  const Field file = Field::read(folder / "config.json");
  for (const char* key : {"quantization_config", "quantization", "compression_config"}) {
    if (file[key]) file[key].refuse("quantised checkpoints are not supported. Use the model's bf16 or fp16 version.");
  }
  Checkpoint checkpoint{.tensors = map_tensors(folder)};
  checkpoint.config =
      read_config(folder, options.families, [&](const std::string& name) { return checkpoint.tensors.contains(name); });
  settle_tie(checkpoint);
  const Layout layout = lay_out(checkpoint.config);
  check_tensors(folder, checkpoint, layout);

  // The tensors know their type better than the config's dtype or torch_dtype, which conversions leave stale.
  const auto is_fp16 = [&](const MatrixSlot& slot) {
    return checkpoint.tensors.at(slot.tensor).type == DataType::fp16;
  };
  checkpoint.config.info.type = std::ranges::all_of(layout.matrices, is_fp16) ? DataType::fp16 : DataType::bf16;
  checkpoint.config.info.name = name_of(folder);
  return checkpoint;
}

Checkpoint open_source(const std::string& source, const LoadOptions& options) {
  std::error_code error;
  const fs::file_status status = fs::status(source, error);
  if (fs::is_directory(status)) return open_folder(source, options);
  if (std::optional<Config> preset = find_preset(source)) return {*std::move(preset), {}};
  if (fs::exists(status)) refuse(source, "this is a file. Give the folder with config.json and the safetensors files.");
  if (!fs::status_known(status)) refuse(source, fmt::format("the folder cannot be read ({}).", error.message()));
  throw CheckpointError(fmt::format("There is no folder or preset named \"{}\". The presets are {}.", source,
                                    fmt::join(Model::presets(), ", ")));
}

void count_bytes(Config& config) {
  ModelInfo& info = config.info;
  const Layout layout = lay_out(config);
  for (const MatrixSlot& slot : layout.matrices) {
    const bool only_looked_up =
        slot.role == MatrixRole::positions || (slot.role == MatrixRole::embeddings && !config.architecture.tied);
    if (!only_looked_up) info.step_weight_bytes += size_of(info.type) * slot.rows * slot.matrix.columns;
  }
  for (const VectorSlot& slot : layout.vectors) info.step_weight_bytes += sizeof(float) * slot.size;
  info.kv_bytes_per_token = 2 * size_of(info.type) * info.layers * info.kv_heads * info.head_dim;
}

}  // namespace

Checkpoint open_checkpoint(const std::string& source, const LoadOptions& options) {
  Checkpoint checkpoint = open_source(source, options);
  count_bytes(checkpoint.config);
  return checkpoint;
}

}  // namespace everkernel::detail
