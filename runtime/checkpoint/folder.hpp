// Finds a checkpoint's files in a folder as people have it, and maps the weights. Everything throws CheckpointError.
#pragma once

#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "jit/os/mapped_file.hpp"
#include "runtime/checkpoint/files.hpp"
#include "runtime/checkpoint/safetensors.hpp"

namespace everkernel::detail {

/// The tensors of a model, with the files that they lie in.
struct MappedTensors {
  Tensors tensors;
  std::set<std::string> unlisted;  ///< Those of them that lie in a shard, but that the index does not name.
  std::vector<MappedFile> files;
  std::string dtype;  ///< What the index says, if anything.
};

/// Of files, relative to a checkpoint's folder.
using Names = std::vector<std::string>;

Names file_names_in(const std::filesystem::path& folder);

/// `folder`, or the current snapshot if it is a repository in the Hugging Face cache.
std::filesystem::path find_snapshot(const std::filesystem::path& folder);

/// The snapshot of the folder `name`, or else of the model with that Hub id, if it is in the Hugging Face cache.
std::optional<std::filesystem::path> find_folder(std::string name);

/// The contents of config.json. If there is none, the refusal says what `files` are instead.
Field read_config_file(const std::filesystem::path& folder, const Names& files);

/// The file of weights, or their index: the one that the config names, or else one of `files`.
std::optional<std::string> choose_weights(const std::filesystem::path& folder, const Field& config, const Names& files);

[[noreturn]] void refuse_lack_of_weights(const std::filesystem::path& folder, const Names& files);

bool is_index(std::string_view name);

/// The folder's name, or that of its repository in the cache.
std::string name_of(const std::filesystem::path& folder);

/// Reads only the headers. `name` is the file of weights, or their index.
MappedTensors map_tensors(const std::filesystem::path& folder, const std::string& name);

/// Says what to give instead of this file.
[[noreturn]] void refuse_lone_file(const std::filesystem::path& file);

}  // namespace everkernel::detail
