// The built-in drafters, which are built on the public interface alone, and how a model comes by its own.
#pragma once

#include <everkernel/drafter.hpp>

#include <optional>
#include <string>
#include <vector>

#include "runtime/model/source.hpp"

namespace everkernel::detail {

inline constexpr const char* kAdviceWithoutDrafter =
    "That concerns only the drafter. An empty `draft`, or --draft-tokens 0, loads the model without.";

DrafterFamily dflash_family();
DrafterFamily qwen3_5_mtp_family();

/// The first of the caller's families, or else of the built-in ones, that recognises this config.
std::optional<DrafterFamily> find_drafter_family(const LoadOptions& options, bool in_target, const Field& config,
                                                 const family::HasTensor& has_tensor);

/// Gives `target` the drafter that the options name, or else its own if it has one. Throws CheckpointError.
void attach_drafter(ModelSource& target, const LoadOptions& options);

std::vector<std::string> drafter_preset_names();

}  // namespace everkernel::detail
