// Sequence: all that the Scheduler knows about one request.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>

#include "runtime/decode/checked_options.hpp"
#include "runtime/decode/draft_policy.hpp"
#include "runtime/decode/items.hpp"
#include "runtime/decode/line.hpp"
#include "runtime/decode/state/holdings.hpp"
#include "runtime/decode/turn_state.hpp"
#include "runtime/decode/verifier.hpp"

namespace everkernel::detail {

/// docs/scheduler.md shows how a sequence moves between these.
enum class SequenceStatus : std::uint8_t {
  waiting,  ///< It has rows to compute, and no slot.
  running,  ///< It has a slot.
  paused,   ///< It gave up its slot while it waited for an Answer.
  cached,   ///< Its turn has finished, and it keeps its state for the next until someone needs the memory.
  idle,     ///< Its turn has finished, and it holds nothing.
};

/// Only the Scheduler and its parts write it.
struct Sequence : std::enable_shared_from_this<Sequence> {
  [[nodiscard]] bool has_finished() const { return turn == nullptr; }
  [[nodiscard]] bool waits_for_answer() const {
    return !has_finished() && verifier.waits_for_answer(options.lock_step);
  }

  /// The length that it will have after the queued steps, if no drafted token is right.
  [[nodiscard]] int planned_length() const { return items.size() + verifier.queued_tokens(); }
  [[nodiscard]] bool generates() const { return options.length_limit > options.prompt_length; }

  [[nodiscard]] bool needs_rows() const {
    if (verifier.has_pending()) return false;
    return generates() ? planned_length() < options.length_limit : holdings.computed < items.size();
  }

  /// Whether rows of its input are still to be scored.
  [[nodiscard]] bool scores() const { return options.score_prompt && next_scored < options.prompt_length - 1; }
  /// The first position that it must compute even if the cache has it, since it needs that row's logits.
  [[nodiscard]] int first_needed_row() const { return scores() ? next_scored : items.size() - 1; }
  /// The rows before its next token, if so many positions are computed.
  [[nodiscard]] int rows_after(int computed) const { return std::max(items.size() - computed, 1); }
  /// Its claim to memory and to a slot.
  [[nodiscard]] LineOrder standing() const { return {.priority = priority, .number = seniority}; }

  /// Whether it is past its prompt and has more tokens to come, each of which takes a step.
  [[nodiscard]] bool decodes() const {
    return verifier.has_pending() ||
           (needs_rows() && planned_length() > options.prompt_length && holdings.computed + 1 >= items.size());
  }

  Items items;
  CheckedOptions options;
  TurnState* turn = nullptr;  ///< The one that it generates for.
  Verifier verifier;
  Acceptance acceptance;  ///< Of the drafter's tokens in this turn.
  Holdings holdings;
  int next_scored = 0;  ///< The position of the first row whose score no step has been asked for.

  SequenceStatus status = SequenceStatus::idle;
  /// Older turns have lower ones. It changes when a turn starts or ends, which voids the results of the queued steps.
  std::uint64_t rank = 0;
  int slot = -1;
  bool new_slot = false;  ///< No step has used it for this sequence yet.
  LinePlace status_place;
  LinePlace holder_place;
  LinePlace arrival_place;

  int priority = 0;             ///< That of its options, or of those that have overtaken it too often.
  std::uint64_t seniority = 0;  ///< Its rank, until the turn first gets a slot. Then it draws a new number.
  int overtaken_steps = 0;
  int overtaken_by = 0;  ///< The highest priority that has done so.

  std::uint64_t planned_step = 0;  ///< The latest that has rows of it.
  bool is_owed = false;            ///< The step being planned keeps a row for it.
  int draft_rows = 0;              ///< And so many more, if that step is matched.
  bool is_stalled = false;         ///< It found no memory when it last had its turn in a step.
};

}  // namespace everkernel::detail
