// Sizes: what a Decoder's options, its model and the free memory come to.
#pragma once

#include <everkernel/decoder.hpp>

#include <algorithm>
#include <optional>
#include <vector>

#include "runtime/decode/step_cost.hpp"

namespace everkernel::detail {

/// Drafts fill a step up to so many rows with logits, and a wider step carries none.
inline constexpr int kDraftingRows = kMaxDraftTokens + 1;

/// The pages of some of the model's layers.
struct PoolShape {
  CacheLayers kind;
  int layers;
  int window;  ///< The widest of those layers', or 0 if they see everything.
  std::size_t pages;
};

struct DrafterSizes {
  int tokens;             ///< The most that it drafts for one sequence.
  bool is_fixed = false;  ///< It drafts them whether that pays or not.
  bool in_one_pass = false;
  /// It needs nothing but the tokens, so it can skip the steps without its drafts, and catch up later.
  bool may_lag = false;
  StepCost cost{};
};

struct Sizes {
  [[nodiscard]] std::size_t pages_for(std::size_t tokens) const { return (tokens + page_tokens - 1) / page_tokens; }
  /// The most that a step scores. Each batch of them takes two commands, and the queue must have room for all.
  [[nodiscard]] int scored_rows() const { return std::min(chunk_rows, 8 * logit_rows); }
  /// The most that a drafter catches up on before one step, which others wait for.
  [[nodiscard]] int catch_up_rows() const { return std::min(chunk_rows, 512); }

  int page_tokens = kPageTokens;
  /// One, or one for the layers that see everything and a second for those that have a window.
  std::vector<PoolShape> pools{};
  std::size_t states = 0;   ///< Recurrent ones, if the model has any.
  std::size_t longest = 0;  ///< The longest sequence that the pools can serve, be the context shorter or not.
  std::size_t pages_per_slot = 0;
  int max_running = 0;  ///< The number of slots.
  int logit_rows = 0;   ///< The most in a step.
  int chunk_rows = 0;
  int busy_chunk_rows = 0;  ///< 0 to let the gap decide.
  std::optional<double> gap_seconds{};
  StepCost cost{};
  std::optional<DrafterSizes> drafter{};  ///< Its pages count among the first pool's.
};

/// Throws InvalidArgument.
Sizes choose_sizes(const Model& model, const DecoderOptions& options, std::size_t free_bytes);

}  // namespace everkernel::detail
