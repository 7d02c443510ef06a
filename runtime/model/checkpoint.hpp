// What a source names, checked so far that loading it can fail only for lack of memory or of a compiler.
#pragma once

#include "runtime/model/config.hpp"
#include "runtime/model/safetensors.hpp"

namespace everkernel::detail {

struct Checkpoint {
  Config config;
  /// Holds the tensor of every slot in the config's Layout, with the right shape and a known type. Empty for a preset.
  Tensors tensors;
};

/// A folder, or else a preset. Throws CheckpointError.
Checkpoint open_checkpoint(const std::string& source, const LoadOptions& options = {});

}  // namespace everkernel::detail
