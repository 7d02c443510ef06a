// The first task of a step. It expands the host's runs into rows. A run may take its token from the sampler of the step
// before, and is then tested for a stop here, so the host can queue a step before it has seen that token.
#pragma once

#include <everkernel/attention_row.hpp>
#include <everkernel/logits_row.hpp>
#include <everkernel/sampling_row.hpp>
#include <everkernel/tile.hpp>

namespace everkernel::detail {

/// The requests that run at once, and so the runs of a step.
inline constexpr int kSlots = 32;
/// The rows of a step whose logits are computed.
inline constexpr int kMaxChoices = 32;
/// The entries of the page tables that a step can change itself: one for each thread of a tile.
inline constexpr int kMaxTableChanges = kStreamingThreads;
/// The host tests all stop ids. One that the device does not know only costs a row that is computed in vain.
inline constexpr int kDeviceStopIds = 14;

/// What stays the same while a request runs. It fills one cache line.
struct alignas(128) RequestSlot {
  SamplingRow sampling;
  std::uint64_t tag;
  std::int32_t stop_ids[kDeviceStopIds];
};

/// What the tasks of a step read, besides its rows.
struct StepDescriptor {
  RequestSlot slots[kSlots];
  SamplingRow sampling[kMaxChoices];
  LogitsRow logits[kMaxChoices];
  std::int32_t choosing_rows[kMaxChoices];
  std::int32_t live_rows;
  std::int32_t live_choices;
};

/// Rows of one sequence at consecutive positions. The last `choices` of them have their logits computed.
struct RunOrder {
  std::int32_t first_row = 0;
  std::int32_t rows = 0;
  std::int32_t position = 0;
  std::int32_t token = -1;  ///< Of a single row. Longer runs have theirs in the manifest.
  std::int32_t forced_token = -1;
  std::int8_t slot = 0;
  std::int8_t follows = -1;  ///< If not negative, the single row's token is what this choice of the step before drew.
  std::int8_t first_choice = 0;
  std::int8_t choices = 0;
  std::int8_t draws = 0;  ///< So many of the choices, from the first on, are drawn in this command.
  bool use_mask = false;
};

struct TableChange {
  std::int32_t entry;
  std::int32_t page;
};

struct BeginStepArguments {
  InOut<StepDescriptor> step;
  Out<std::int32_t> tokens;  ///< One for each row of the Program. Empty if only the sampler follows.
  Out<AttentionRow> rows;
  Out<std::int32_t> page_tables;
  In<SamplingResult> sampled;
  // The manifest: what is too long for the arguments, in pinned memory.
  In<std::int32_t> manifest_tokens;
  In<TableChange> table_changes;
  std::int32_t pages_per_slot = 0;
  std::int32_t live_rows = 0;
  std::int32_t live_choices = 0;
  std::uint32_t used_choices = 0;  ///< A bit for each that belongs to a run.
  std::int32_t run_count = 0;
  RunOrder runs[kSlots];
};

/// The host rewrites its memory during a launch, so no cached line may serve.
EVERKERNEL_PORTABLE std::int32_t read_pinned(const std::int32_t& word) {
#ifdef __CUDA_ARCH__
  return __ldcv(&word);
#else
  return word;
#endif
}

EVERKERNEL_PORTABLE const RunOrder& run_of(const BeginStepArguments& arguments, int row) {
  int index = 0;
  for (int later = 1; later < arguments.run_count; ++later) index += arguments.runs[later].first_row <= row ? 1 : 0;
  return arguments.runs[index];
}

/// Whether the step before drew no token or a stop id.
EVERKERNEL_PORTABLE bool stops(const RequestSlot& slot, std::int32_t token) {
  bool stopped = token < 0;
  for (const std::int32_t id : slot.stop_ids) stopped |= id == token;
  return stopped;
}

EVERKERNEL_PORTABLE void begin_live_row(const BeginStepArguments& arguments, int row) {
  StepDescriptor& step = arguments.step[0];
  const RunOrder run = run_of(arguments, row);
  const RequestSlot& slot = step.slots[run.slot];
  std::int32_t token = run.rows == 1 ? run.token : read_pinned(arguments.manifest_tokens[row]);
  if (run.follows >= 0) token = arguments.sampled[run.follows].token;
  const bool live = run.follows < 0 || !stops(slot, token);
  const std::int32_t position = run.position + row - run.first_row;
  const bool forward = !arguments.tokens.empty();

  if (const int nth = row - (run.first_row + run.rows - run.choices); nth >= 0) {
    const int choice = run.first_choice + nth;
    const LogitsRow logits{live ? position + 1 : -1, token, slot.tag};
    SamplingRow sampling = slot.sampling;
    sampling.position = position + 1;
    sampling.forced_token = run.forced_token;
    sampling.use_mask = run.use_mask;
    sampling.skip = !live || nth >= run.draws;
    step.sampling[choice] = sampling;
    step.logits[choice] = logits;
    step.choosing_rows[choice] = row;
  }
  if (forward) {
    arguments.tokens[row] = token;
    arguments.rows[row] = {live ? position : -1, run.slot * arguments.pages_per_slot};
  }
}

/// Does all that has the number `index`: a row, a choice, a change to the page tables. None reads what another writes.
EVERKERNEL_PORTABLE void begin_step(const BeginStepArguments& arguments, int index) {
  StepDescriptor& step = arguments.step[0];
  if (index < arguments.live_rows) {
    begin_live_row(arguments, index);
  } else if (index < static_cast<int>(arguments.tokens.size())) {
    arguments.tokens[index] = -1;
    arguments.rows[index] = {-1, 0};
  }
  if (index < kMaxChoices && (arguments.used_choices >> index & 1U) == 0) {
    step.sampling[index].skip = true;
    step.logits[index] = {-1, -1, 0};
    step.choosing_rows[index] = -1;
  }
  if (index == 0) {
    step.live_rows = arguments.live_rows;
    step.live_choices = arguments.live_choices;
  }
  if (index < static_cast<int>(arguments.table_changes.size())) {
    const TableChange& change = arguments.table_changes[index];
    arguments.page_tables[read_pinned(change.entry)] = read_pinned(change.page);
  }
}

}  // namespace everkernel::detail
