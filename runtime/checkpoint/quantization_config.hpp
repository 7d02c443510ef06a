// What a checkpoint says about its quantised weights. Which modules are quantised is told by their tensors.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

#include "runtime/checkpoint/files.hpp"

namespace everkernel::detail {

enum class Method : std::uint8_t { none, awq, gptq, compressed_tensors, fp8, mxfp4, modelopt };

/// GPTQ's first version stores each zero point less one, and its writers disagree about a zero point of 0.
enum class ZeroShift : std::uint8_t {
  none,
  wraps,    ///< AutoGPTQ: it becomes 15.
  borrows,  ///< GPTQModel: it becomes 15, and takes one from the next in its word.
};

/// The weights that share a scale.
struct ScaleBlock {
  int rows;
  int columns;
};

struct QuantizationConfig {
  Method method = Method::none;
  ZeroShift zero_shift = ZeroShift::none;
  /// Those that the config names. One scale for a row or for the tensor shows in the scales' shape.
  std::vector<ScaleBlock> int4_blocks{};
  std::vector<ScaleBlock> fp8_blocks{};
  bool may_lack_zeros = false;   ///< Some INT4 weights are symmetric.
  bool scatters_groups = false;  ///< GPTQ's activation order: only `g_idx` tells which group a column is in.
};

/// From the contents of config.json and of the quantiser's own file, if there is one.
/// Throws CheckpointError, also for a setting that we would compute wrongly.
QuantizationConfig parse_quantization_config(const Field& config, const std::optional<Field>& beside);

/// The same, where the quantiser's file is looked for in `folder`.
QuantizationConfig read_quantization_config(const Field& config, const std::filesystem::path& folder);

}  // namespace everkernel::detail
