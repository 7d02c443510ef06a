#include "tests/support/draft_checkpoint.hpp"

#include <fmt/core.h>

#include <cmath>
#include <cstddef>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "tests/support/numeric.hpp"

namespace everkernel::test {
namespace {

constexpr int kMarkovRank = 8;

/// A vector if it has no columns.
void add_weight(TinyCheckpoint& checkpoint, const std::string& module, int rows, int columns = 0) {
  const DataType type = checkpoint.shape().type;
  std::mt19937 engine(checkpoint.tensors.size());
  const Values values = columns == 0
                            ? Values(rows, 1)
                            : random_values(engine, std::size_t{1} * rows * columns, std::sqrt(3.0 / columns), type);
  checkpoint.tensors[module + ".weight"] = {
      columns == 0 ? std::vector{rows} : std::vector{rows, columns}, {values.begin(), values.end()}, type};
}

void turn_into_dflash(TinyCheckpoint& checkpoint, bool is_dspark) {
  const CheckpointShape& shape = checkpoint.shape();
  for (auto& [name, tensor] : std::exchange(checkpoint.tensors, {})) {
    if (name.starts_with("model.layers.") || name == "model.norm.weight") {
      checkpoint.tensors[name.substr(name.find('.') + 1)] = std::move(tensor);
    }
  }
  add_weight(checkpoint, "fc", shape.hidden, 2 * shape.hidden);
  add_weight(checkpoint, "hidden_norm", shape.hidden);
  for (int layer = 0; layer < shape.layers; ++layer) {
    add_weight(checkpoint, fmt::format("layers.{}.self_attn.q_norm", layer), shape.head_dim);
    add_weight(checkpoint, fmt::format("layers.{}.self_attn.k_norm", layer), shape.head_dim);
  }
  if (is_dspark) add_weight(checkpoint, "markov_head.markov_w1", shape.vocabulary, kMarkovRank);
  if (is_dspark) add_weight(checkpoint, "markov_head.markov_w2", shape.vocabulary, kMarkovRank);
  checkpoint.write_tensors();
  checkpoint.edit_config(fmt::format(
      R"({{"model_type": "qwen3", "architectures": ["{}"], "markov_rank": {},
           "dflash_config": {{"target_layer_ids": [0, 1], "mask_token_id": 5, "block_size": 8}}}})",
      is_dspark ? "Qwen3DSparkModel" : "DFlashDraftModel", is_dspark ? kMarkovRank : 0));
}

/// Its layer is a copy of the last one.
void add_mtp(TinyCheckpoint& checkpoint) {
  const CheckpointShape& shape = checkpoint.shape();
  const std::string last = fmt::format("model.layers.{}.", shape.layers - 1);
  for (const auto& [name, tensor] : decltype(checkpoint.tensors)(checkpoint.tensors)) {
    if (name.starts_with(last)) checkpoint.tensors["mtp.layers.0." + name.substr(last.size())] = tensor;
  }
  add_weight(checkpoint, "mtp.fc", shape.hidden, 2 * shape.hidden);
  for (const char* norm : {"mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"}) {
    add_weight(checkpoint, norm, shape.hidden);
  }
  checkpoint.write_tensors();
}

CheckpointShape target_shape(DrafterKind kind, CheckpointShape shape) {
  if (kind == DrafterKind::mtp) shape.delta_nets = {0};
  return shape;
}

}  // namespace

const char* name_of(DrafterKind kind) {
  return std::array{"dflash", "dspark", "mtp", "itself", "recurrent"}.at(static_cast<std::size_t>(kind));
}

DraftingPair::DraftingPair(DrafterKind kind, CheckpointShape shape) : target(target_shape(kind, shape)), kind_(kind) {
  ++shape.seed;
  if (kind == DrafterKind::mtp) add_mtp(target);
  if (kind == DrafterKind::dflash || kind == DrafterKind::dspark) {
    turn_into_dflash(drafter.emplace(shape), kind == DrafterKind::dspark);
  }
  if (kind == DrafterKind::recurrent) {
    shape.convolutions = {0};
    shape.vocabulary += 3;
    drafter.emplace(shape);
  }
}

LoadOptions DraftingPair::options() const {
  LoadOptions options{.draft_quantize = Quantization::none};
  if (kind_ != DrafterKind::mtp) options.draft = (drafter ? *drafter : target).folder();
  return options;
}

}  // namespace everkernel::test
