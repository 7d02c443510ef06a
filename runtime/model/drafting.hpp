// What a Decoder asks of a model that has a drafter, and of the drafter.
#pragma once

#include <everkernel/model.hpp>

#include <optional>

#include "runtime/model/config.hpp"
#include "runtime/step/recording.hpp"

namespace everkernel::detail {

/// Its `forward` and `embed` are not for use: take the functions below.
std::optional<Model> drafter_of(const Model& model);

const Config& config_of(const Model& model);

/// Model::forward, in a role.
void add_forward(const Model& model, Graph& graph, const ForwardStep& step, const DraftingRole& role);

/// Model::embed for the model's drafter, from the table of either.
void add_drafter_embedding(const Model& model, Graph& graph, Span<const std::int32_t> tokens, Span<float> hidden);

/// What the drafter's Markov head adds to the logits that follow `tokens`. `ranks` is for [tokens][rank] in between.
void add_markov_bias(const Model& drafter, Graph& graph, Span<const std::int32_t> tokens, Span<float> ranks,
                     Span<float> bias);

}  // namespace everkernel::detail
