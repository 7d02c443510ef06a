// DrafterFamily: what turns a config.json into a model that drafts for another, its target. See docs/drafters.md.
#pragma once

#include <everkernel/family.hpp>

#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace everkernel {

/// The most tokens that a drafter drafts for one step.
inline constexpr int kMaxDrafterTokens = 7;

namespace family {

/// In Drafting::target_states: the one after the last norm.
inline constexpr int kFinalState = -1;

/// Adds head(table[the token before]) to the logits of a block's rows, which are then sampled in turn.
struct MarkovHead {
  int rank = 0;  ///< 0 for none.
  std::string table{};
  std::string head{};
};

/// A drafter's blocks are built for two kinds of pass, which StepBuilder::is_drafting tells apart. One *follows* each
/// step of the target over the same rows, and only its pages and states count. The other *drafts*, and has logits.
struct Drafting {
  /// The target's residual stream after so many layers. A pass that follows has them side by side as kept("target").
  std::vector<int> target_states{};
  /// With it, one pass over the last token and rows of this one drafts all tokens. Without, each pass drafts one.
  std::optional<int> mask_token{};
  /// With a mask token: each row drafts the token after its own, and not that which it stands for.
  bool drafts_from_anchor = false;
  MarkovHead markov{};  ///< Needs a mask token.
  /// Each row has the position before its token's, so a sequence's first row is unused.
  bool lags = false;
  int most_tokens = kMaxDrafterTokens;
  /// If its head knows only some of the target's tokens: an I64 tensor, with which row i is token i + offsets[i].
  std::string token_offsets{};
  /// The default of LoadOptions::draft_quantize.
  Quantization format = Quantization::fp8;
};

struct Drafter {
  /// Without a module for `embeddings` it reads the target's, and without one for `head` it gets a copy of that.
  Architecture model{};
  Drafting drafting{};
};

/// Values of fp32, side by side.
Value join_columns(StepBuilder& step, const std::vector<Value>& values);

// For a State that is one row of an fp32 value.

/// Stores each row's value.
void remember(StepBuilder& step, State state, Value value);
/// What the position before stored, or zeros. It is for a pass with one row of each sequence.
Value recall(StepBuilder& step, State state, int width);
/// Both, for any rows: each gets the value of the position before.
Value delay(StepBuilder& step, State state, Value value);

}  // namespace family

struct DrafterFamily {
  /// It is looked for among the target's own files, and used unless LoadOptions::draft is given.
  bool lies_in_target = false;
  std::function<bool(const family::Setting& config, const family::HasTensor& has_tensor)> recognizes;
  /// Refuses, with Setting::refuse, whatever does not fit the target.
  std::function<family::Drafter(const family::Setting& config, const family::HasTensor& has_tensor,
                                const family::Shape& target)>
      describe;
};

}  // namespace everkernel
