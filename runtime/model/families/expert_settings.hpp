// What the families with experts have in common.
#pragma once

#include <everkernel/experts_block.hpp>

#include <optional>
#include <string>

namespace everkernel::detail {

/// What a family takes where its config is silent.
struct ExpertDefaults {
  int experts;
  int choices;
  int ffn;
};

/// A block that has only its sizes. `ffn_key` names the size of one expert.
family::ExpertsBlock read_experts(const family::Setting& count, const family::Setting& config,
                                  const std::string& ffn_key, const ExpertDefaults& defaults);

/// transformers takes either name for the number of experts in some families, and `other` then wins.
family::Setting expert_count(const family::Setting& config, const std::string& own, const std::string& other);

/// A size of a feed-forward network.
int read_ffn(const family::Setting& setting, std::optional<int> fallback);

/// The modules of an expert that has tensors of its own.
struct ExpertModules {
  std::string gate;
  std::string up;
  std::string down;
};

/// Names the experts under `module`, as this checkpoint has them: stacked, or else each apart.
void name_experts(family::ExpertsBlock& block, const std::string& module, const ExpertModules& apart,
                  const family::HasTensor& has_tensor);

/// Names the router, the experts and the shared one as Qwen does. `mlp` has its dot.
void name_qwen_experts(family::ExpertsBlock& block, const std::string& mlp, const family::HasTensor& has_tensor);

/// Whether the tensor is there, perhaps without the "model." that a base model's class leaves out.
bool is_saved(const std::string& tensor, const family::HasTensor& has_tensor);

/// Puts `block` in the place of a layer's feed-forward block, whose norm and activation it takes over.
void replace_feed_forward(family::Architecture& model, int layer, family::ExpertsBlock block);

}  // namespace everkernel::detail
