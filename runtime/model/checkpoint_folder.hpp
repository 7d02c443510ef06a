// Finds a checkpoint's files in a folder as people have it, and maps the weights. Everything throws CheckpointError.
#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "jit/os/mapped_file.hpp"
#include "runtime/model/safetensors.hpp"

namespace everkernel::detail {

/// The tensors of a model, with the files that they lie in.
struct MappedTensors {
  Tensors tensors;
  std::set<std::string> unlisted;  ///< Those of them that lie in a shard, but that the index does not name.
  std::vector<MappedFile> files;
};

/// `folder` if it has a config.json, or the current snapshot if it is a repository in the Hugging Face cache.
std::filesystem::path find_snapshot(const std::filesystem::path& folder);

/// The folder's name, or that of its repository in the cache.
std::string name_of(const std::filesystem::path& folder);

/// Reads only the headers. `chosen` is the file or index that the config names, or empty.
MappedTensors map_tensors(const std::filesystem::path& folder, const std::string& chosen);

/// Says what to give instead of this file.
[[noreturn]] void refuse_lone_file(const std::filesystem::path& file);

}  // namespace everkernel::detail
