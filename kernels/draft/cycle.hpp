// What a step with drafts does on the device between BeginStep and the model, so that the host can queue it before it
// knows how many drafts of the step before were right. Each function is one thread's. See docs/scheduler.md.
#pragma once

#include <kernels/step/begin_step.hpp>

namespace everkernel::detail {

/// The widest step that carries a drafter's drafts. Its row i is its logit row i.
inline constexpr int kMatchedRows = 8;

/// A row of a range that was planned as if all drafts of the step before were right.
struct ChainedRow {
  std::int16_t slot = 0;
  std::uint8_t follows = 0;         ///< The first row of its sequence in that step.
  std::uint8_t earlier_drafts = 0;  ///< 0 for any other row.
  bool is_first = false;
};

struct AcceptArguments {
  InOut<StepDescriptor> step;
  InOut<std::int32_t> tokens;
  InOut<AttentionRow> rows;
  InOut<StateRow> state_rows;
  // For each row of the step before.
  In<SamplingResult> sampled;
  In<std::int32_t> drafts;
  std::int32_t stored_states[kMatchedRows] = {};
  ChainedRow chained[kMatchedRows];
};

/// Moves the row back over the wrong drafts, as the host will when it sees them.
EVERKERNEL_PORTABLE void accept_drafts(const AcceptArguments& on, int row) {
  if (row >= kMatchedRows || on.chained[row].earlier_drafts == 0 || on.rows[row].position < 0) return;
  const ChainedRow chained = on.chained[row];
  StepDescriptor& step = on.step[0];
  const RequestSlot& slot = step.slots[chained.slot];
  const int end = chained.follows + chained.earlier_drafts;
  int last = chained.follows;
  while (last < end && on.sampled[last].token == on.drafts[last + 1] && !stops(slot, on.sampled[last].token)) ++last;

  const std::int32_t token = on.sampled[last].token;
  const bool live = !stops(slot, token);
  const std::int32_t position = on.rows[row].position - (end - last);
  on.tokens[row] = token;
  on.rows[row].position = live ? position : -1;
  step.sampling[row].position = position + 1;
  step.sampling[row].skip = !live;
  step.logits[row] = {live ? position + 1 : -1, token, slot.tag};
  if (on.state_rows.empty()) return;
  if (chained.is_first) on.state_rows[row].from = on.stored_states[last];
  if (!live) on.state_rows[row] = {};
}

/// One row of a drafter's pass, by the rows of the step.
struct PassRow {
  std::int32_t token = -1;   ///< If not negative, it stands in for the token of `source`.
  std::int8_t source = -1;   ///< The row whose position it has. Negative if it is unused.
  std::int8_t guessed = -1;  ///< The row whose sample it guesses, which gives the token of the row after that.
  std::int8_t head_row = 0;  ///< Where the drafter's head leaves its logits.
  bool knows_previous = true;
  bool is_steered = true;  ///< The mask and the forced token of `guessed` apply.
};

/// What the tasks of a pass read, besides its rows.
struct PassDescriptor {
  SamplingRow sampling[kMatchedRows];
  LogitsRow logits[kMatchedRows];
  PassRow rows[kMatchedRows];
  std::int32_t live_rows;
  std::int32_t plan;
};

struct BeginPassArguments {
  In<StepDescriptor> step;
  In<std::int32_t> step_tokens;
  In<AttentionRow> step_rows;
  In<StateRow> step_state_rows;
  Out<PassDescriptor> pass;
  Out<std::int32_t> tokens;  ///< One for each row of the Program.
  Out<AttentionRow> rows;
  Out<StateRow> state_rows;
  std::int32_t lag = 0;
  std::int32_t vocabulary = 0;  ///< Of the table that the tokens are looked up in.
  std::int32_t plan = 0;
  std::int32_t live_rows = 0;  ///< 0 for a pass over all the step's rows, which guesses nothing.
  PassRow given[kMatchedRows];
};

/// The drafter draws with the target's noise, so equal logits give equal tokens at any temperature.
EVERKERNEL_PORTABLE void describe_guess(const BeginPassArguments& on, int row) {
  const PassRow given = on.given[row];
  const int guessed = given.guessed < 0 ? 0 : given.guessed;
  SamplingRow sampling = on.step[0].sampling[guessed];
  LogitsRow logits = on.step[0].logits[guessed];
  if (given.guessed < 0) logits.position = -1;
  if (!given.knows_previous) logits.previous_token = -1;
  if (!given.is_steered) sampling.forced_token = -1;
  sampling.use_mask = sampling.use_mask && given.is_steered;
  sampling.top_count = 0;
  sampling.use_counts = sampling.log_probability = false;
  sampling.skip = logits.position < 0;

  PassDescriptor& pass = on.pass[0];
  pass.sampling[row] = sampling;
  pass.logits[row] = logits;
  pass.rows[row] = given;
}

EVERKERNEL_PORTABLE void begin_pass(const BeginPassArguments& on, int row) {
  if (row >= static_cast<int>(on.tokens.size())) return;
  const bool guesses = on.live_rows > 0;
  if (row == 0) {
    on.pass[0].live_rows = guesses ? on.live_rows : on.step[0].live_rows;
    on.pass[0].plan = on.plan;
  }
  if (guesses) describe_guess(on, row);

  const int source = guesses ? on.given[row].source : row;
  const int from = source < 0 ? 0 : source;
  const std::int32_t token = guesses && on.given[row].token >= 0 ? on.given[row].token : on.step_tokens[from];
  const AttentionRow place = on.step_rows[from];
  const bool is_used = source >= 0 && place.position >= 0;
  // An embedding row has no token, and padding may give the target more of them.
  on.tokens[row] = token >= 0 && token < on.vocabulary ? token : 0;
  on.rows[row] = {is_used ? place.position - on.lag : -1, place.first_page};
  if (on.state_rows.empty()) return;

  StateRow state = is_used ? on.step_state_rows[from] : StateRow{};
  const bool follows_its_row = !guesses || (row > 0 && on.given[row - 1].source == source - 1);
  if (state.from == StateRow::kRowBefore && !follows_its_row) state.from = on.step_state_rows[from - 1].to;
  on.state_rows[row] = state;
}

/// logits = head + bias, in the target's vocabulary.
struct SpreadArguments {
  In<PassDescriptor> pass;
  In<float> head;           ///< [any rows][own_vocabulary]
  In<float> bias;           ///< [rows][own_vocabulary]. Optional.
  In<std::int32_t> places;  ///< Each of the target's tokens among the drafter's, or -1. Empty if they are the same.
  Out<float> logits;        ///< [rows][vocabulary]
  std::int32_t own_vocabulary = 0;
  std::int32_t vocabulary = 0;
};

EVERKERNEL_PORTABLE void spread_logits(const SpreadArguments& on, int token) {
  if (token >= on.vocabulary) return;
  const int place = on.places.empty() ? token : on.places[token];
  const bool is_known = place >= 0 && place < on.own_vocabulary;
  // Far below any logit, yet allowed: a mask may leave nothing else.
  constexpr float kUnknown = -1e30F;
  for (int row = 0; row < on.pass[0].live_rows; ++row) {
    float logit = is_known ? on.head[on.pass[0].rows[row].head_row * on.own_vocabulary + place] : kUnknown;
    if (is_known && !on.bias.empty()) logit += on.bias[row * on.own_vocabulary + place];
    on.logits[row * on.vocabulary + token] = logit;
  }
}

struct PlaceArguments {
  In<PassDescriptor> pass;
  In<SamplingResult> sampled;
  InOut<StepDescriptor> step;
  InOut<std::int32_t> tokens;
  InOut<std::int32_t> drafts;       ///< The same, but no BeginStep overwrites them.
  InOut<std::int32_t> host_drafts;  ///< The same again, for each queued plan.
};

EVERKERNEL_PORTABLE void place_draft(const PlaceArguments& on, int row) {
  const PassDescriptor& pass = on.pass[0];
  if (row >= pass.live_rows || pass.rows[row].guessed < 0) return;
  const int to = pass.rows[row].guessed + 1;
  // A drafter that fails is merely wrong.
  const std::int32_t token = pass.sampling[row].skip || on.sampled[row].token < 0 ? 0 : on.sampled[row].token;
  on.tokens[to] = on.drafts[to] = on.host_drafts[pass.plan * kMatchedRows + to] = token;
  on.step[0].logits[to].previous_token = token;
}

}  // namespace everkernel::detail
