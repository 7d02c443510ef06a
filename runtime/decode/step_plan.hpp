// What the Scheduler asks of a Runner, and what it gets back.
#pragma once

#include <everkernel/sampling_row.hpp>
#include <everkernel/state_row.hpp>

#include <cstdint>
#include <span>
#include <vector>

namespace everkernel::detail {

struct Sequence;

/// Two steps, and room for two runs of the sampler that lock-step adds.
inline constexpr int kMaxPlans = 4;

/// What a range is for, besides advancing its sequence's state.
enum class Role : std::uint8_t {
  none,
  last,     ///< The turn ends with it.
  pending,  ///< Its logits wait for the caller's Answer.
  sample,   ///< They choose the next token.
};

/// What an Answer asks of the sampler.
struct Steering {
  std::int32_t forced_token = -1;
  bool masked = false;  ///< By Verifier::answer_mask.
};

/// The rows of one sequence in a step, at consecutive positions. Drafted tokens are its last `logit_rows - 1`.
struct RowRange {
  const Sequence* sequence = nullptr;
  int slot = 0;
  bool new_slot = false;  ///< The slot has another request's options, tables and pages.
  int position = 0;       ///< Of the first row.
  int rows = 0;
  /// The logit row of the step before that samples the only row's token, or -1 if the host knows the tokens.
  int follows = -1;
  Role role = Role::none;
  int logit_rows = 0;       ///< So many rows at the end have their logits computed.
  int first_logit_row = 0;  ///< A step's logit rows are numbered in order, without gaps.
  int samples = 0;          ///< So many logit rows at the start are sampled.
  int outcome = 0;          ///< Which of the Verifier's outcomes its first logit row gives.
  Steering steering{};
  int first_scored = 0;  ///< From this position on, so many rows give the log-probability of the input after them.
  int scored_rows = 0;
  int drafter_tokens = 0;  ///< Its drafted tokens, if they are the drafter's and so not known yet.
  /// Those of the step that it `follows`. It is planned as if all were right, and the device moves it back.
  int earlier_drafts = 0;
};

/// Positions that the model has computed and its drafter has not.
struct CatchUp {
  const Sequence* sequence = nullptr;
  int position = 0;
  int rows = 0;
};

struct PageCopy {
  int pool;
  std::int32_t to;
  std::int32_t from;
};

/// The entries of a slot's page table from `first` on.
struct TableUpdate {
  int pool;
  int slot;
  int first;
  std::span<const std::int32_t> pages;
};

/// Submit it before the next call of the Scheduler: until then, the sequences are as it needs them.
struct StepPlan {
  int index = 0;           ///< Below kMaxPlans, and different for all that are queued.
  std::uint64_t step = 0;  ///< Counts forward passes.
  bool forward = true;     ///< If not, only the sampler runs, on the logits that `step` left.
  int rows = 0;            ///< Of a forward pass, like all below but `ranges`.
  int logit_rows = 0;
  int scored_rows = 0;      ///< With any, the step's logits do not stay on the device.
  bool is_matched = false;  ///< Each row is to get the bits of a step of its own.
  bool drafter_follows = false;
  CatchUp catch_up{};  ///< Before the step.
  std::vector<RowRange> ranges;
  std::vector<PageCopy> page_copies;  ///< In this order, before the step.
  std::vector<TableUpdate> table_updates;
  std::vector<StateRow> state_rows;  ///< For each row, if the model has recurrent state.
};

/// What a step brought back for one of its ranges.
struct RangeResult {
  std::span<const SamplingResult> samples{};
  std::span<const float> logits{};           ///< [logit_rows][vocabulary], if the request reads them.
  std::span<const float> hidden{};           ///< [logit_rows][hidden], likewise.
  std::span<const SamplingResult> scores{};  ///< [scored_rows]. That of an embedding row is not written.
  std::span<const std::int32_t> drafts{};    ///< [drafter_tokens]
};

}  // namespace everkernel::detail
