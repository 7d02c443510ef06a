// The first task of a decode step. It feeds each row the token that the step before sampled, advances its position and
// tests for a stop, so the host can queue a step before it has seen that token.
#pragma once

#include <everkernel/attention_row.hpp>
#include <everkernel/logits_row.hpp>
#include <everkernel/sampling_row.hpp>
#include <everkernel/view.hpp>

namespace everkernel::detail {

inline constexpr int kStepRows = 32;
/// The host tests all stop ids. One that the device does not know only costs a row that is computed in vain.
inline constexpr int kDeviceStopIds = 14;

/// What stays the same while a request runs. It fills one cache line.
struct alignas(128) RequestSlot {
  SamplingRow sampling;
  std::uint64_t tag;
  std::int32_t stop_ids[kDeviceStopIds];
};

/// What the other tasks of a step read.
struct StepDescriptor {
  RequestSlot slots[kStepRows];
  SamplingRow sampling[kStepRows];
  LogitsRow logits[kStepRows];
  AttentionRow sequences[kStepRows];
  std::int32_t tokens[kStepRows];
  std::int32_t live_rows;
};

/// What the host says about one row. The default is an unused row.
struct RowOrder {
  std::int32_t token = -1;
  std::int32_t position = -1;
  std::int32_t table_entry = -1;  ///< Which entry of the page table becomes `page`.
  std::int32_t page = 0;
  std::int32_t forced_token = -1;
  std::int16_t slot = 0;
  /// If not negative, token and position follow from this row of the step before.
  std::int16_t follows = -1;
  bool chooses = false;  ///< Its logits are those of a token.
  bool samples = false;  ///< That token is drawn in this command.
  bool use_mask = false;
};

template <int kRows>
struct BeginStepArguments {
  InOut<StepDescriptor> step;
  Out<std::int32_t> page_table;  ///< [kStepRows][pages_per_slot]
  In<SamplingResult> sampled;    ///< [kStepRows]
  std::int32_t pages_per_slot = 0;
  /// 0 if only the sampler follows, to draw from the logits of the step before.
  std::int32_t live_rows = 0;
  RowOrder rows[kRows];
};

struct RowInput {
  std::int32_t token;
  std::int32_t position;
};

/// Reads what the step before left. All rows do so before any row is written.
template <int kRows>
EVERKERNEL_PORTABLE RowInput read_row(const BeginStepArguments<kRows>& arguments, int row) {
  const RowOrder& order = arguments.rows[row];
  if (order.follows < 0) return {order.token, order.position};

  const StepDescriptor& step = arguments.step[0];
  const std::int32_t token = arguments.sampled[order.follows].token;
  const std::int32_t position = step.sequences[order.follows].position;
  bool stopped = token < 0;
  for (const std::int32_t id : step.slots[order.slot].stop_ids) stopped |= id == token;
  return {stopped ? -1 : token, stopped ? -1 : position + 1};
}

template <int kRows>
EVERKERNEL_PORTABLE void write_row(const BeginStepArguments<kRows>& arguments, int row, RowInput input) {
  const RowOrder order = arguments.rows[row];
  StepDescriptor& step = arguments.step[0];
  const std::uint64_t tag = step.slots[order.slot].tag;
  const bool live = input.position >= 0;

  SamplingRow sampling = step.slots[order.slot].sampling;
  sampling.position = input.position + 1;
  sampling.forced_token = order.forced_token;
  sampling.use_mask = order.use_mask;
  sampling.skip = !live || !order.samples;
  step.sampling[row] = sampling;
  if (arguments.live_rows == 0) return;

  step.tokens[row] = input.token;
  step.sequences[row] = {input.position, order.slot * arguments.pages_per_slot};
  step.logits[row] = {live && order.chooses ? input.position + 1 : -1, input.token, tag};
  if (order.table_entry >= 0) arguments.page_table[order.table_entry] = order.page;
  if (row == 0) step.live_rows = arguments.live_rows;
}

}  // namespace everkernel::detail
