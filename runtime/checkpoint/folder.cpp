#include "runtime/checkpoint/folder.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <iterator>
#include <system_error>

#include "jit/os/system.hpp"

namespace everkernel::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kIndexEnding = ".safetensors.index.json";

constexpr const char* kWeights = "model.safetensors";
constexpr const char* kIndex = "model.safetensors.index.json";

// Sorted, and without hidden files such as the "._model.safetensors" that macOS leaves on other systems' disks.
Names ending_in(const Names& files, std::string_view ending) {
  Names names;
  std::ranges::copy_if(files, std::back_inserter(names), [&](const std::string& name) {
    return name.ends_with(ending) && !name.starts_with('.') && name.find('/') == std::string::npos;
  });
  std::ranges::sort(names);
  return names;
}

bool is_pickle(std::string_view name) {
  // Trainers leave other pickles, such as training_args.bin, beside the weights.
  return (name.ends_with(".bin") && name.find("model") != std::string_view::npos) || name.ends_with(".pt") ||
         name.ends_with(".pth") || name.ends_with(".ckpt") || name.ends_with(".bin.index.json");
}

// Returns if there is nothing among `files` that could be taken for a model.
void refuse_other_formats(const fs::path& folder, const Names& files) {
  if (!ending_in(files, ".gguf").empty()) refuse(folder, kGgufAdvice);
  if (std::ranges::any_of(ending_in(files, ""), is_pickle)) refuse(folder, kPickleAdvice);
}

Tensors map_one_file(const fs::path& file, std::vector<MappedFile>& files) {
  return parse_safetensors(file, files.emplace_back(map_file(file)).bytes());
}

void map_shards(const fs::path& index, MappedTensors& mapped) {
  mapped.dtype = Field::read(index)["metadata"]["dtype"].text("");
  Tensors unlisted;
  for (const auto& [shard, names] : parse_index(index, map_file(index).bytes())) {
    const fs::path file = index.parent_path() / shard;
    Tensors tensors = map_one_file(file, mapped.files);
    for (const std::string& name : names) {
      auto tensor = tensors.extract(name);
      if (tensor.empty()) {
        refuse(file, fmt::format("it lacks tensor {}, which the index puts here. Download both again.", quote(name)));
      }
      mapped.tensors.insert(std::move(tensor));
    }
    unlisted.merge(tensors);
  }
  // transformers loads all that a shard holds.
  for (const auto& entry : unlisted) {
    if (mapped.tensors.insert(entry).second) mapped.unlisted.insert(entry.first);
  }
}

std::optional<fs::path> hub_cache() {
  if (const auto cache = environment("HF_HUB_CACHE")) return *cache;
  if (const auto home = environment("HF_HOME")) return fs::path(*home) / "hub";
  const std::optional<fs::path> caches = user_cache_folder();
  return caches ? std::optional(*caches / "huggingface" / "hub") : std::nullopt;
}

}  // namespace

Names file_names_in(const fs::path& folder) {
  Names names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    names.push_back(entry->path().filename().string());
  }
  return names;
}

fs::path find_snapshot(const fs::path& folder) {
  const fs::path branch = folder / "refs" / "main";
  if (is_present(folder / "config.json") || !is_present(branch)) return folder;
  const MappedFile text = map_file(branch);
  return folder / "snapshots" / text.bytes().substr(0, text.bytes().find_first_not_of("0123456789abcdef"));
}

std::optional<fs::path> find_folder(std::string name) {
  std::error_code ignored;
  if (fs::is_directory(name, ignored)) return find_snapshot(name);
  if (const std::size_t slash = name.find('/'); slash != std::string::npos) name.replace(slash, 1, "--");
  const std::optional<fs::path> cache = hub_cache();
  if (!cache || name.find('/') != std::string::npos) return std::nullopt;
  fs::path snapshot = find_snapshot(*cache / ("models--" + name));
  const auto has = [&](const char* file) { return fs::is_regular_file(snapshot / file, ignored); };
  return has("config.json") || has("adapter_config.json") ? std::optional(std::move(snapshot)) : std::nullopt;
}

Field read_config_file(const fs::path& folder, const Names& files) {
  if (is_present(folder / "config.json")) return Field::read(folder / "config.json");
  refuse_other_formats(folder, files);
  refuse(folder, "there is no config.json. Give the folder that holds it and the model's safetensors files.");
}

std::optional<std::string> choose_weights(const fs::path& folder, const Field& config, const Names& files) {
  if (const Field chosen = config["transformers_weights"]) {
    if (!stays_in_folder(chosen.text())) chosen.refuse("must name a file inside the checkpoint's folder.");
    return chosen.text();
  }
  for (const char* name : {kWeights, kIndex}) {
    if (std::ranges::count(files, name) > 0) return name;
  }
  // AutoGPTQ writes names like gptq_model-4bit-128g.safetensors.
  for (const std::string_view ending : {kIndexEnding, std::string_view(".safetensors")}) {
    Names names = ending_in(files, ending);
    std::erase(names, "adapter_model.safetensors");
    if (names.empty()) continue;
    if (names.front().find("-of-") != std::string::npos) {
      refuse(folder, "there are shards, but model.safetensors.index.json is missing. Download it too.");
    }
    if (names.size() == 1) return names.front();
    refuse(folder, fmt::format("both {} and {} could be the weights. Rename the right one to model{}.", quote(names[0]),
                               quote(names[1]), ending));
  }
  return std::nullopt;
}

void refuse_lack_of_weights(const fs::path& folder, const Names& files) {
  refuse_other_formats(folder, files);
  refuse(folder, "there is neither model.safetensors nor model.safetensors.index.json. Download the weights too.");
}

bool is_index(std::string_view name) { return name.ends_with(kIndexEnding); }

std::string name_of(const fs::path& folder) {
  std::error_code ignored;
  fs::path path = fs::absolute(folder, ignored).lexically_normal();
  if (!path.has_filename()) path = path.parent_path();
  // The cache has models--<owner>--<name>/snapshots/<commit>.
  const std::string repository = path.parent_path().parent_path().filename().string();
  if (path.parent_path().filename() == "snapshots" && repository.starts_with("models--")) {
    return repository.substr(repository.rfind("--") + 2);
  }
  return path.filename().string();
}

MappedTensors map_tensors(const fs::path& folder, const std::string& name) {
  MappedTensors mapped;
  if (is_index(name)) {
    map_shards(folder / name, mapped);
  } else {
    mapped.tensors = map_one_file(folder / name, mapped.files);
  }
  return mapped;
}

void refuse_lone_file(const fs::path& file) {
  if (file.extension() == ".gguf") refuse(file, kGgufAdvice);
  if (is_pickle(file.filename().string())) refuse(file, kPickleAdvice);
  refuse(file, "this is a file. Give the folder with config.json and the safetensors files.");
}

}  // namespace everkernel::detail
