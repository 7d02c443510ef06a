// The tensors of a folder's safetensors files, mapped rather than copied.
#pragma once

#include <everkernel/numbers.hpp>

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "jit/os/mapped_file.hpp"

namespace everkernel::detail {

struct Tensor {
  std::string dtype;
  bool supported;  ///< Whether `dtype` is a DataType.
  DataType type;
  std::vector<std::int64_t> shape;
  std::string_view bytes;  ///< At any alignment.
  MappedFile mapping;
};

using Tensors = std::map<std::string, Tensor>;

/// Reads the headers of model.safetensors, or else of the shards in model.safetensors.index.json.
/// Throws CheckpointError.
Tensors map_tensors(const std::filesystem::path& folder);

/// The values of a supported tensor.
std::vector<float> to_floats(const Tensor& tensor);

}  // namespace everkernel::detail
