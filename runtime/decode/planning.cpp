// The Scheduler's choice of rows for a step.
#include <algorithm>

#include "runtime/decode/scheduler.hpp"

namespace everkernel::detail {
namespace {

/// The Answer is used up by the draw that it steers.
void plan_draw(Run& run) {
  run.role = Role::draw;
  run.draws = 1;
  run.reply = std::exchange(run.sequence->reply, std::nullopt).value_or(Reply{});
  ++run.sequence->drawing;
}

/// Which of the step's logits are whose depends on its Program, and so on all of its runs.
void number_choices(Flight& flight, bool gathers) {
  int rows = 0;
  int choices = 0;
  for (Run& run : flight.runs) {
    rows += run.rows;
    choices += run.choices;
    run.first_choice = (gathers ? choices : rows) - run.choices;
    if (run.choices > 0) run.sequence->choices.first = run.first_choice;
  }
}

}  // namespace

void Scheduler::fill_queue() {
  while (queued_ < kMaxFlights) {
    Flight& flight = queued(queued_);
    plan_draws(flight);
    flight.forward = flight.runs.empty();
    if (flight.forward && may_plan_step()) plan_step(flight);
    if (flight.runs.empty()) return;

    if (flight.forward) {
      number_choices(flight, runner_.gathers(flight));
      ++counts_.steps;
      counts_.rows += flight.rows;
    }
    flight.step = counts_.steps;
    ++queued_;
    runner_.submit(flight);
  }
}

// Serves the Answers that came after their logits had been queued.
void Scheduler::plan_draws(Flight& flight) {
  for (const auto& sequence : running_) {
    if (!sequence->has_offer() || !sequence->reply) continue;
    sequence->offer = Offer::none;
    const Choices& choices = sequence->choices;
    if (choices.step == counts_.steps && sequence->slot >= 0) {
      plan_draw(flight.runs.emplace_back(Run{.sequence = sequence,
                                             .epoch = sequence->epoch,
                                             .position = sequence->items.size() - 1,
                                             .rows = 1,
                                             .choices = 1,
                                             .first_choice = choices.current(),
                                             .outcome = choices.accepted}));
    } else {
      // A later step has overwritten the logits, so the next one computes them again.
      drop_choices(*sequence);
    }
  }
}

bool Scheduler::may_plan_step() {
  // A step can take its tokens only from the step just before it, so all older ones must have landed.
  if (queued_ > 0 && queued(0).step != counts_.steps) return false;
  // Rows that verify a draft, and those after them, are planned from tokens that the host has seen. All sequences wait
  // together, or this one would have only every other step.
  return std::ranges::none_of(slots_, [](Sequence* holder) {
    if (holder == nullptr || holder->drawing == 0) return false;
    if (holder->choices.has_more()) return true;
    holder->draft.look_up(holder->items.ids(), holder->settings.speculate);
    return !holder->draft.tokens().empty();
  });
}

void Scheduler::plan_step(Flight& flight) {
  const std::uint64_t step = counts_.steps + 1;
  const bool busy = std::ranges::any_of(slots_, [](const Sequence* holder) { return holder && holder->decodes(); });
  const int most_rows = busy ? sizes_.busy_chunk_rows : sizes_.chunk_rows;
  // Each sequence with a slot is owed one row and one choice. Prompts and drafts get the rest.
  auto owed = static_cast<int>(
      std::ranges::count_if(slots_, [](const Sequence* holder) { return holder && holder->needs_rows(); }));
  // A draft is only a guess, so it also leaves room for those in line.
  auto in_line = static_cast<int>(
      std::ranges::count_if(running_, [](const auto& each) { return each->slot < 0 && each->needs_rows(); }));
  bool out_of_slots = false;

  for (std::size_t rank = 0; rank < running_.size(); ++rank) {
    Sequence& sequence = *running_[rank];
    if (!sequence.needs_rows()) continue;
    if (sequence.slot >= 0) owed = std::max(owed - 1, 0);
    if (sequence.slot < 0) --in_line;
    const int rows = most_rows - flight.rows - owed;
    const int choices = std::min(rows, kMaxChoices - flight.choices - owed);
    const bool has_room = choices > 0;
    if (sequence.slot < 0) {
      out_of_slots = out_of_slots || !has_room || !claim_slot(sequence);
      if (out_of_slots) continue;
    }
    if (!has_room || !cache_.prepare(sequence, step)) continue;
    const bool had_pages = plan_run(flight, rank, {.rows = rows, .drafted = std::max(choices - 1 - in_line, 0)});
    cache_.publish(sequence, step);
    // Younger sequences have no page left then, so none of them could go on either.
    if (!had_pages) return;
  }
}

bool Scheduler::plan_run(Flight& flight, std::size_t rank, Room room) {
  Sequence& sequence = *running_[rank];
  const int& computed = sequence.pages.computed;
  const int start = computed;
  const bool follows = start == sequence.items.size();
  const int end = follows ? start + 1 : std::min(sequence.items.size(), start + room.rows);
  bool had_pages = true;
  while (computed < end && had_pages) had_pages = cache_.advance(sequence, end, flight.page_copies) || take_page(rank);
  if (computed == start) return had_pages;

  Run& run = flight.runs.emplace_back(Run{.sequence = running_[rank],
                                          .epoch = sequence.epoch,
                                          .position = start,
                                          .rows = computed - start,
                                          .follows = follows ? sequence.choices.current() : -1});
  if (computed == sequence.planned_length() && !sequence.generates()) {
    run.role = Role::last;
  } else if (computed == sequence.planned_length()) {
    sequence.choices = {.step = counts_.steps + 1};
    if (run.rows == 1 && !follows) plan_draft(flight, run, room.drafted);
    plan_choices(run);
  }
  flight.rows += run.rows;
  flight.choices += run.choices;
  return had_pages;
}

// A draft is only a guess, so it takes no page from anyone.
void Scheduler::plan_draft(Flight& flight, Run& run, int most) {
  Sequence& sequence = *run.sequence;
  sequence.draft.look_up(sequence.items.ids(), sequence.settings.speculate);
  const std::span draft = sequence.draft.tokens();
  const int length = sequence.items.size();
  const auto wanted = static_cast<int>(std::min<std::size_t>(draft.size(), most));
  const int end = std::min(length + wanted, sequence.settings.length_limit - 1);
  while (sequence.pages.computed < end && cache_.advance(sequence, end, flight.page_copies)) continue;

  Choices& choices = sequence.choices;
  choices.drafted = sequence.pages.computed - length;
  std::ranges::copy(draft.first(choices.drafted), choices.draft.begin());
  run.rows += choices.drafted;
  counts_.drafted += choices.drafted;
}

void Scheduler::plan_choices(Run& run) {
  Sequence& sequence = *run.sequence;
  // A draw counts its token for the penalties, which could not be taken back if it were made in vain.
  const bool guesses = sequence.last_answer_was_empty && !sequence.settings.sampling.use_counts;
  if (sequence.settings.lock_step == LockStep::off || sequence.reply) {
    plan_draw(run);
  } else {
    run.role = Role::offer;
    sequence.offer = guesses ? Offer::token : Offer::logits;
  }
  run.choices = 1 + sequence.choices.drafted;
  if (guesses) run.draws = run.choices;
  sequence.choices.all_drawn = guesses;
}

bool Scheduler::claim_slot(Sequence& sequence) {
  auto* slot = std::ranges::find(slots_, nullptr);
  if (slot == slots_.end()) {
    slot = std::ranges::find_if(slots_, [&](const Sequence* holder) { return gives_way(*holder); });
    if (slot == slots_.end()) return false;
    release_slot(**slot);
  }
  *slot = &sequence;
  sequence.slot = static_cast<int>(slot - slots_.begin());
  return true;
}

// Takes one page from the end of the sequence that misses it least. That frees nothing if others hold it too.
bool Scheduler::take_page(std::size_t rank) {
  if (!resting_.empty()) {
    cache_.drop_last_page(*resting_.front());
    if (resting_.front()->pages.computed == 0) resting_.erase(resting_.begin());
    return true;
  }
  for (std::size_t other = running_.size(); other-- > 0;) {
    Sequence& victim = *running_[other];
    const bool yields = other > rank || victim.slot < 0 || gives_way(victim);
    if (!yields || victim.pages.computed == 0) continue;
    cache_.drop_last_page(victim);
    ++counts_.pages_taken;
    return true;
  }
  return false;
}

// Whether only its caller can move it on, and neither the queue nor the step being planned needs its slot.
bool Scheduler::gives_way(const Sequence& sequence) const {
  return sequence.has_offer() && sequence.choices.step <= counts_.steps && !sequence.reply && sequence.drawing == 0;
}

}  // namespace everkernel::detail
