#include "runtime/model/drafting.hpp"

#include <utility>

#include "kernels/embedding/embedding.hpp"
#include "runtime/graph/private.hpp"
#include "runtime/model/state.hpp"

namespace everkernel::detail {
namespace {

const PackedMatrix& weights_of(const ModelState& model, family::Matrix matrix) {
  return model.weights.matrices[matrix.index].members.front();
}

}  // namespace

std::optional<Model> drafter_of(const Model& model) {
  const std::shared_ptr<const ModelState>& state = Private::state(model)->drafter;
  if (!state) return std::nullopt;
  Model drafter = model;
  Private::state(drafter) = state;
  return drafter;
}

const Config& config_of(const Model& model) { return Private::state(model)->config; }

void add_drafter_embedding(const Model& model, Graph& graph, Span<const std::int32_t> tokens, Span<float> hidden) {
  const ModelState& target = *Private::state(model);
  const family::Architecture& drafter = target.drafter->config.architecture;
  const ModelState& owner = drafter.embeddings.empty() ? target : *target.drafter;
  graph.add(embedding(weights_of(owner, owner.config.embeddings), tokens, hidden, drafter.embedding_scale));
}

void add_markov_bias(const Model& drafter, Graph& graph, Span<const std::int32_t> tokens, Span<float> ranks,
                     Span<float> bias) {
  const ModelState& state = *Private::state(drafter);
  graph.add(embedding(weights_of(state, state.config.markov_table), tokens, ranks));
  graph.add(gemm({.weights = weights_of(state, state.config.markov_head),
                  .rows = static_cast<int>(tokens.size()),
                  .input = ranks,
                  .output = bias,
                  .constant_weights = true}));
}

}  // namespace everkernel::detail
