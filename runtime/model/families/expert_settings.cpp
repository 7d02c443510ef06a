#include "runtime/model/families/expert_settings.hpp"

#include <fmt/core.h>

#include <utility>

namespace everkernel::detail {

family::ExpertsBlock read_experts(const family::Setting& count, const family::Setting& config,
                                  const std::string& ffn_key, const ExpertDefaults& defaults) {
  const family::Setting choices = config["num_experts_per_tok"];
  family::ExpertsBlock block{.experts = count.integer(1, kMostExperts, defaults.experts),
                             .choices = choices.integer(1, kMostChoices, defaults.choices),
                             .ffn = read_ffn(config[ffn_key], defaults.ffn)};
  if (block.choices > block.experts) choices.refuse(fmt::format("there are only {} experts.", block.experts));
  return block;
}

family::Setting expert_count(const family::Setting& config, const std::string& own, const std::string& other) {
  return config[config[other] ? other : own];
}

int read_ffn(const family::Setting& setting, std::optional<int> fallback) {
  const int size = setting.integer(1, family::kLargestShape.ffn, fallback);
  if (size % 8 != 0) setting.refuse("only multiples of 8 are supported.");
  return size;
}

void name_experts(family::ExpertsBlock& block, const std::string& module, const ExpertModules& apart,
                  const family::HasTensor& has_tensor) {
  if (is_saved(module + ".gate_up_proj", has_tensor)) {
    block.up = {module + ".gate_up_proj"};
    block.down = {module + ".down_proj"};
  } else {
    block.up = {module, {apart.gate, apart.up}};
    block.down = {module, {apart.down}};
  }
}

bool is_saved(const std::string& tensor, const family::HasTensor& has_tensor) {
  return has_tensor(tensor) || has_tensor(tensor.substr(tensor.find('.') + 1));
}

void replace_feed_forward(family::Architecture& model, int layer, family::ExpertsBlock block) {
  family::Block& place = model.blocks[2 * layer + 1];
  const auto& dense = *place.target<family::FeedForwardBlock>();
  block.norm = dense.norm;
  block.activation = dense.activation;
  place = std::move(block);
}

}  // namespace everkernel::detail
