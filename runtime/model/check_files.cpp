// What can be told of a checkpoint before its weights are there.
#include <everkernel/model.hpp>

#include <fmt/core.h>

#include <algorithm>
#include <set>
#include <system_error>

#include "runtime/checkpoint/folder.hpp"
#include "runtime/checkpoint/quantization_config.hpp"
#include "runtime/model/drafters/drafters.hpp"
#include "runtime/model/source.hpp"

namespace everkernel::detail {
namespace {

namespace fs = std::filesystem;

bool is_of_quantized_module(const std::string& tensor) {
  return tensor.ends_with(".qweight") || tensor.ends_with(".weight_scale") || tensor.ends_with(".weight_scale_inv");
}

// `tensors` are those that an index names, if there is one.
void check_settings(const fs::path& folder, const Field& file, const std::set<std::string>& tensors,
                    const LoadOptions& options) {
  const auto has_tensor = [&](const std::string& name) { return tensors.contains(name); };
  // A drafter can be checked only with its target.
  if (!find_drafter_family(options, false, file, has_tensor)) read_config(folder, options.families, has_tensor);
  // A quantiser's own file may be left over beside plain weights, so it counts only once the tensors bear it out.
  if (std::ranges::any_of(tensors, is_of_quantized_module)) {
    read_quantization_config(file, folder);
  } else {
    parse_quantization_config(file, std::nullopt);
  }
}

// The file of weights, or their index and, once that is there, its shards.
Names model_files(const fs::path& folder, const std::optional<Names>& listing, const LoadOptions& options) {
  const Names files = listing ? *listing : file_names_in(folder);
  const Field file = read_config_file(folder, files);
  const std::optional<std::string> weights = choose_weights(folder, file, files);
  if (listing && !weights) refuse_lack_of_weights(folder, files);

  Names wanted{weights.value_or("model.safetensors")};
  std::set<std::string> tensors;
  if (const fs::path index = folder / wanted.front(); is_index(wanted.front()) && is_present(index)) {
    for (const auto& [shard, names] : parse_index(index, map_file(index).bytes())) {
      wanted.push_back(shard);
      tensors.insert(names.begin(), names.end());
    }
  }
  check_settings(folder, file, tensors, options);
  return wanted;
}

}  // namespace

CheckpointFiles check_checkpoint_files(const std::string& given, const std::optional<Names>& listing,
                                       const LoadOptions& options) {
  std::error_code ignored;
  if (fs::is_regular_file(given, ignored)) refuse_lone_file(given);
  const fs::path folder = find_snapshot(given);
  CheckpointFiles found{folder.string()};
  Names& wanted = found.missing;
  if (const std::optional<fs::path> adapter = choose_adapter(folder, options.adapter)) {
    const Field base = read_adapter_config(*adapter)["base_model_name_or_path"];
    if (holds_only_adapter(folder)) found.base = base.text();
    if (holds_only_adapter(folder) && found.base.empty()) base.refuse("must name the model that the adapter is for.");
  }
  if (found.base.empty()) wanted = model_files(folder, listing, options);
  if (is_present(folder / kAdapterConfig)) wanted.emplace_back(kAdapterWeights);

  std::erase_if(wanted, [&](const std::string& name) { return fs::exists(folder / name, ignored); });
  for (const std::string& name : wanted) {
    if (!listing || std::ranges::count(*listing, name) > 0) continue;
    if (std::ranges::count(*listing, "adapter_model.bin") > 0 && name == kAdapterWeights) refuse(folder, kPickleAdvice);
    refuse(folder, fmt::format("the model needs {}, which is not among its files. Use a complete copy.", quote(name)));
  }
  return found;
}

}  // namespace everkernel::detail
