// What a source names, checked so far that loading it can fail only for lack of memory or of a compiler.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "runtime/checkpoint/chunk.hpp"
#include "runtime/model/config.hpp"
#include "runtime/step/weights.hpp"

namespace everkernel::detail {

struct ModelSource {
  Config config;
  /// Holds the tensors of every declared vector, with the right shapes and types. Null for a preset.
  std::unique_ptr<const MappedTensors> mapped;
  std::unique_ptr<const Adapter> adapter;
  std::vector<std::vector<MatrixSource>> matrices;  ///< For each part of each declared matrix.
};

/// A folder, or else a preset. Throws CheckpointError.
ModelSource open_source(const std::string& source, const LoadOptions& options);

/// With random weights.
ModelSource open_preset(Config config, const LoadOptions& options);

/// As Model::check_files.
CheckpointFiles check_checkpoint_files(const std::string& given, const std::optional<std::vector<std::string>>& listing,
                                       const LoadOptions& options);

/// The folder of the adapter that applies to the model in `folder`, if any. Throws CheckpointError if two do.
std::optional<std::filesystem::path> choose_adapter(const std::filesystem::path& folder, const std::string& given);

/// Whether a folder has an adapter, but no model of its own.
bool holds_only_adapter(const std::filesystem::path& folder);

}  // namespace everkernel::detail
