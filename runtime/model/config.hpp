// Everything about a model but its weights.
#pragma once

#include <everkernel/model.hpp>

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/checkpoint/files.hpp"
#include "runtime/step/inventory.hpp"

namespace everkernel::detail {

struct Config {
  ModelInfo info{};
  family::Architecture architecture{};
  std::string model_type{};
  std::string dtype{};  ///< As the checkpoint names it, such as "bfloat16". Empty if it does not.
  std::optional<Quantization> expert_format{};  ///< Of a preset whose namesake has quantised experts.
  std::optional<Field> file{};                  ///< Its config.json.
  std::optional<family::Drafting> drafting{};   ///< If it is a drafter.

  // What the architecture comes to, once it has been declared.
  Inventory inventory{};
  std::vector<family::Build> builds{};
  family::Matrix embeddings{};
  std::optional<family::Matrix> positions{};
  family::NormWeights final_norm{};
  family::Matrix head{};

  std::optional<std::vector<int>> taps{};  ///< If it has a drafter: the states that this reads.
  // Of a drafter.
  int target_width = 0;  ///< Of all those states together.
  family::Matrix markov_table{};
  family::Matrix markov_head{};
  std::vector<std::int32_t> token_places{};  ///< Each of the target's tokens among its own, or -1. Empty for the same.
};

/// Reads config.json and generation_config.json, through one of `families` or else a built-in one. The name, type and
/// byte counts in `info` are left to the caller, as is quantisation.
/// Throws CheckpointError, also for a model that we would compute wrongly.
Config read_config(const std::filesystem::path& folder, std::span<const Family> families = {},
                   const family::HasTensor& has_tensor = {});

/// The same for the contents of a config.json alone.
Config describe_model(const Field& file, std::span<const Family> families = {},
                      const family::HasTensor& has_tensor = {});

std::optional<Config> find_preset(const std::string& name);
std::vector<std::string> preset_names();

/// Checks the architecture, lets its blocks declare, and fills in the sizes of `info`. Throws InvalidArgument.
void declare_model(Config& config);

/// Gives a model whose head was to be its embeddings one of its own.
void untie_head(Config& config);

/// Throws InvalidArgument, which names the family and repeats `error`.
[[noreturn]] void blame_family(const Config& config, const InvalidArgument& error);

/// Whether a tensor of this name is likely to matter to the result, so that it is an error if nothing takes it.
bool belongs_to_model(const Config& config, std::string_view tensor);

}  // namespace everkernel::detail
