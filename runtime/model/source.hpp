// What a source names, checked so far that loading it can fail only for lack of memory or of a compiler.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "runtime/checkpoint/chunk.hpp"
#include "runtime/checkpoint/folder.hpp"
#include "runtime/model/config.hpp"
#include "runtime/step/weights.hpp"

namespace everkernel::detail {

/// For each part of each declared matrix.
using MatrixSources = std::vector<std::vector<MatrixSource>>;

struct ModelSource {
  Config config;
  /// Holds the tensors of every declared vector, with the right shapes and types. Null for a preset.
  std::shared_ptr<const MappedTensors> mapped;
  std::unique_ptr<const Adapter> adapter{};
  MatrixSources matrices{};
  std::filesystem::path folder{};
  std::unique_ptr<ModelSource> drafter{};  ///< Its copy of the head refers to the tensors above.
};

/// A folder, or else a preset or a cached Hub id, with its drafter. Throws CheckpointError, as all below do.
ModelSource open_source(const std::string& source, const LoadOptions& options);

/// The same without a drafter, and before `with_formats`.
ModelSource open_model(const std::string& source, const LoadOptions& options);

/// Chooses the matrices' formats, and counts the bytes.
ModelSource with_formats(ModelSource source, const LoadOptions& options);

struct MappedFolder {
  Field config;
  std::shared_ptr<MappedTensors> mapped;
};

MappedFolder map_folder(const std::filesystem::path& folder);

/// It refers to `mapped`.
family::HasTensor tensor_test(const MappedTensors& mapped);

/// Checks all that `config` declares, and that no tensor is left over. `file` is its config.json.
MatrixSources read_tensors(const std::filesystem::path& folder, const Field& file, const Config& config,
                           const MappedTensors& mapped, Adapter* adapter);

/// For random weights.
MatrixSources blank_matrices(const Inventory& inventory);

/// As Model::check_files.
CheckpointFiles check_checkpoint_files(const std::string& given, const std::optional<std::vector<std::string>>& listing,
                                       const LoadOptions& options);

/// The folder of the adapter that applies to the model in `folder`, if any. Throws CheckpointError if two do.
std::optional<std::filesystem::path> choose_adapter(const std::filesystem::path& folder, const std::string& given);

/// Whether a folder has an adapter, but no model of its own.
bool holds_only_adapter(const std::filesystem::path& folder);

}  // namespace everkernel::detail
