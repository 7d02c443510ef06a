// Everything about a model but its weights.
#pragma once

#include <everkernel/model.hpp>

#include <filesystem>
#include <optional>

#include "runtime/model/rope.hpp"

namespace everkernel::detail {

struct Config {
  ModelInfo info{};
  Rope rope{};
  float norm_epsilon = 1e-5F;
  bool tied = false;  ///< The embeddings are the head too.
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
};

/// Reads config.json and generation_config.json. The name, type and byte counts in `info` are left to the caller.
/// Throws CheckpointError, also for a model that we would compute wrongly.
Config read_config(const std::filesystem::path& folder);

std::optional<Config> find_preset(const std::string& name);

}  // namespace everkernel::detail
