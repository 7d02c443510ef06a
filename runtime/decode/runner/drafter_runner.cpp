#include "runtime/decode/runner/drafter_runner.hpp"

#include <algorithm>
#include <functional>
#include <numeric>
#include <vector>

#include "runtime/decode/sequence.hpp"
#include "runtime/model/drafting.hpp"

namespace everkernel::detail {
namespace {

template <class Arguments>
const PassProgram<Arguments>& narrowest_for(const std::vector<PassProgram<Arguments>>& programs, int rows) {
  return *std::ranges::find_if(programs, [&](const auto& each) { return each.rows >= rows; });
}

template <class Arguments>
void submit_pass(const PassProgram<Arguments>& pass, const Arguments& arguments, Uploader& uploader) {
  const Change change(*pass.task, arguments);
  uploader.submit(pass.program, {&change, 1});
}

int first_row_of(const StepPlan& plan, const RowRange& range) {
  return std::transform_reduce(plan.ranges.data(), &range, 0, std::plus(),
                               [](const RowRange& each) { return each.rows; });
}

/// The row of a pass that guesses the draft of this number, for a range that starts at row `first`.
PassRow guess(const RowRange& range, int first, int draft, int source, int head_row) {
  const bool is_answered = range.steering.masked || range.steering.forced_token >= 0;
  return {.source = static_cast<std::int8_t>(source),
          .guessed = static_cast<std::int8_t>(first + draft),
          .head_row = static_cast<std::int8_t>(head_row),
          .is_steered = draft == 0 || !is_answered};
}

}  // namespace

DrafterRunner::DrafterRunner(const Model& model, const DecoderOptions& options, const Sizes& sizes,
                             const StepMemory& memory, ProgramBatch& batch)
    : pages_(sizes.pools.front().pages),
      memory_(model, options, sizes),
      programs_(model, options, sizes, memory, memory_, batch),
      drafting_(*config_of(memory_.drafter).drafting) {}

void DrafterRunner::copy_page(const PageCopy& copy, Uploader& uploader) const {
  for (const Span<std::byte>& layer : memory_.layer_caches) {
    uploader.copy(rows_of(layer, pages_, copy.to), rows_of(layer, pages_, copy.from));
  }
}

void DrafterRunner::catch_up(const StepPlan& plan, const BeginStepArguments& step, Uploader& uploader) const {
  const auto [sequence, position, rows] = plan.catch_up;
  const Span<std::int32_t> tokens = rows_of(memory_.missed_tokens, kMaxPlans, plan.index);
  std::ranges::copy(sequence->items.ids().subspan(position, rows), tokens.data());
  const PassProgram<BeginStepArguments>& pass = narrowest_for(programs_.catch_up, rows);
  BeginStepArguments arguments = pass.arguments;
  arguments.manifest_tokens = tokens;
  arguments.state_rows = {};
  arguments.table_entries = step.table_entries;
  arguments.live_rows = rows;
  arguments.range_count = 1;
  arguments.ranges[0] = {.position = position,
                         .token = tokens.data()[0],
                         .rows = static_cast<std::int16_t>(rows),
                         .slot = static_cast<std::int16_t>(sequence->slot)};
  submit_pass(pass, arguments, uploader);
}

void DrafterRunner::draft(const StepPlan& plan, const BeginStepArguments& step, Uploader& uploader) {
  begin(plan, step, uploader);
  const int longest = std::ranges::max_element(plan.ranges, {}, &RowRange::drafter_tokens)->drafter_tokens;
  if (longest > 0 && drafting_.mask_token) draft_block(plan, uploader);
  for (int turn = 0; turn < longest && !programs_.turns.empty(); ++turn) draft_in_turn(plan, turn, uploader);
}

void DrafterRunner::begin(const StepPlan& plan, const BeginStepArguments& step, Uploader& uploader) {
  AcceptArguments accept = programs_.begin.arguments;
  std::ranges::copy(stored_states_, accept.stored_states);
  std::ranges::transform(plan.state_rows, stored_states_.begin(), &StateRow::to);
  for (const RowRange& range : plan.ranges) {
    for (int row = 0; range.earlier_drafts > 0 && row < range.rows; ++row) {
      accept.chained[first_row_of(plan, range) + row] = {
          static_cast<std::int16_t>(range.slot),
          static_cast<std::uint8_t>(step.ranges[&range - plan.ranges.data()].follows),
          static_cast<std::uint8_t>(range.earlier_drafts), row == 0};
    }
  }
  const std::array changes{Change(*programs_.begin_step, step), Change(*programs_.begin.task, accept)};
  uploader.submit(programs_.begin.program, changes);
}

// Its rows are those of the step.
void DrafterRunner::draft_block(const StepPlan& plan, Uploader& uploader) const {
  BeginPassArguments arguments = programs_.block.arguments;
  arguments.plan = plan.index;
  const int skipped = drafting_.drafts_from_anchor ? 0 : 1;
  for (const RowRange& range : plan.ranges) {
    const int first = first_row_of(plan, range);
    for (int nth = 0; range.drafter_tokens > 0 && nth < range.drafter_tokens + skipped; ++nth) {
      const int row = first + nth;
      PassRow& given = arguments.given[row] = guess(range, first, nth - skipped, row, row);
      if (nth < skipped) given.guessed = -1;
      if (nth > 0) given.token = *drafting_.mask_token;
      given.knows_previous = nth == skipped;
      arguments.live_rows = row + 1;
    }
  }
  submit_pass(programs_.block, arguments, uploader);
}

void DrafterRunner::draft_in_turn(const StepPlan& plan, int turn, Uploader& uploader) const {
  const auto takes_part = [&](const RowRange& range) { return range.drafter_tokens > turn; };
  const auto& pass = narrowest_for(programs_.turns, static_cast<int>(std::ranges::count_if(plan.ranges, takes_part)));
  BeginPassArguments arguments = pass.arguments;
  arguments.plan = plan.index;
  for (const RowRange& range : plan.ranges) {
    if (!takes_part(range)) continue;
    const int row = arguments.live_rows++;
    const int first = first_row_of(plan, range);
    const int source = first + turn;
    const int in_block = source + (drafting_.drafts_from_anchor ? 0 : 1);
    arguments.given[row] = guess(range, first, turn, source, drafting_.mask_token ? in_block : row);
  }
  submit_pass(pass, arguments, uploader);
}

void DrafterRunner::follow(int rows, Uploader& uploader) const {
  uploader.submit(narrowest_for(programs_.follow, rows).program, {});
}

std::span<const std::int32_t> DrafterRunner::drafts(const StepPlan& plan, const RowRange& range) const {
  if (range.drafter_tokens == 0) return {};
  const std::int32_t* all = rows_of(memory_.host_drafts, kMaxPlans, plan.index).data();
  return {all + first_row_of(plan, range) + 1, static_cast<std::size_t>(range.drafter_tokens)};
}

}  // namespace everkernel::detail
