// What a source names, checked so far that loading it can fail only for lack of memory or of a compiler.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "runtime/model/checkpoint_folder.hpp"
#include "runtime/model/config.hpp"
#include "runtime/model/stored_matrix.hpp"

namespace everkernel::detail {

/// Where the rows of a MatrixSlot come from.
struct MatrixSource {
  StoredMatrix stored;  ///< Has no values in a preset.
  /// Its codes, scales and zeros are packed as they are. Otherwise it is packed from numbers.
  bool keeps_codes = false;
  /// If the matrix is reordered, the stored column that each packed one is.
  std::vector<std::int32_t> order{};
};

struct Checkpoint {
  Config config;
  /// Holds the tensor of every vector in the config's Layout, with the right shape and type. Null for a preset.
  std::unique_ptr<const MappedTensors> mapped;
  std::vector<MatrixSource> matrices;  ///< One for each of the Layout's.
};

/// A folder, or else a preset. Throws CheckpointError.
Checkpoint open_checkpoint(const std::string& source, const LoadOptions& options);

}  // namespace everkernel::detail
