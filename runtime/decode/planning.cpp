// The Scheduler's choice of rows for a step.
#include <algorithm>

#include "runtime/decode/scheduler.hpp"

namespace everkernel::detail {
namespace {

/// The Answer is used up by the draw that it steers.
void plan_draw(Row& row) {
  row.role = Role::draw;
  row.samples = true;
  row.reply = std::exchange(row.sequence->reply, std::nullopt).value_or(Reply{});
  ++row.sequence->drawing;
}

}  // namespace

void Scheduler::fill_queue() {
  while (queued_ < kMaxFlights) {
    Flight& flight = queued(queued_);
    plan_draws(flight);
    flight.forward = flight.rows.empty();
    // A step can take its tokens only from the step just before it, so all older ones must have landed.
    if (flight.forward && (queued_ == 0 || queued(0).step == steps_)) plan_step(flight);
    if (flight.rows.empty()) return;

    if (flight.forward) {
      ++steps_;
      rows_ += flight.rows.size();
    }
    flight.step = steps_;
    ++queued_;
    runner_.submit(flight);
  }
}

// Serves the Answers that came after their logits had been queued.
void Scheduler::plan_draws(Flight& flight) {
  for (const auto& sequence : running_) {
    if (!sequence->offer || !sequence->reply) continue;
    const Offer offer = *std::exchange(sequence->offer, std::nullopt);
    const int position = sequence->items.size() - 1;
    if (offer.step == steps_ && sequence->slot >= 0) {
      flight.rows.resize(std::max<std::size_t>(flight.rows.size(), offer.row + 1));
      plan_draw(flight.rows[offer.row] = {.sequence = sequence, .epoch = sequence->epoch, .position = position});
    } else {
      // A later step has overwritten the logits, so the next one computes them again.
      cache_.truncate(*sequence, position);
    }
  }
}

void Scheduler::plan_step(Flight& flight) {
  const std::uint64_t step = steps_ + 1;
  // Each sequence with a slot is owed one row. Prompts get the rest.
  auto owed = std::ranges::count_if(slots_, [](const Sequence* holder) { return holder && holder->needs_rows(); });
  const auto has_room = [&] { return std::ssize(flight.rows) + owed < kStepRows; };
  bool out_of_slots = false;

  for (std::size_t rank = 0; rank < running_.size(); ++rank) {
    Sequence& sequence = *running_[rank];
    if (!sequence.needs_rows()) continue;
    if (sequence.slot >= 0) {
      owed = std::max<std::ptrdiff_t>(owed - 1, 0);
    } else {
      out_of_slots = out_of_slots || !has_room() || !claim_slot(sequence);
      if (out_of_slots) continue;
    }
    if (!cache_.adopt_prefix(sequence, step)) continue;

    const int end = sequence.planned_length();
    while (sequence.pages.computed < end && has_room()) {
      // Younger sequences have no page left then, so none of them could go on either.
      if (!plan_row(flight, rank)) return;
    }
    cache_.publish(sequence, step);
  }
}

bool Scheduler::plan_row(Flight& flight, std::size_t rank) {
  Sequence& sequence = *running_[rank];
  const int position = sequence.pages.computed;
  while (!cache_.advance(sequence, flight.page_copies)) {
    if (!take_page(rank)) return false;
  }
  Row& row = flight.rows.emplace_back(Row{.sequence = running_[rank], .epoch = sequence.epoch, .position = position});
  if (position == sequence.items.size()) row.follows = sequence.last_row;
  if (position + 1 == sequence.planned_length()) plan_choice(row, static_cast<int>(flight.rows.size()) - 1);
  return true;
}

void Scheduler::plan_choice(Row& row, int index) {
  Sequence& sequence = *row.sequence;
  sequence.last_row = index;
  if (!sequence.generates()) {
    row.role = Role::last;
  } else if (sequence.settings.lock_step == LockStep::off || sequence.reply) {
    plan_draw(row);
  } else {
    // A draw counts its token for the penalties, which could not be taken back if the guess were wrong.
    row.role = Role::offer;
    row.samples = sequence.last_answer_was_empty && !sequence.settings.sampling.use_counts;
    sequence.offer = Offer{.step = steps_ + 1, .row = index, .drawn = row.samples};
  }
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
  const auto shorten = [&](Sequence& victim) {
    cache_.truncate(victim, static_cast<int>(victim.pages.held.size() - 1) * kPageTokens);
  };
  if (!resting_.empty()) {
    shorten(*resting_.front());
    if (resting_.front()->pages.held.empty()) resting_.erase(resting_.begin());
    return true;
  }
  for (std::size_t other = running_.size(); other-- > 0;) {
    Sequence& victim = *running_[other];
    const bool yields = other > rank || victim.slot < 0 || gives_way(victim);
    if (!yields || victim.pages.held.empty()) continue;
    shorten(victim);
    ++pages_taken_;
    return true;
  }
  return false;
}

// Whether only its caller can move it on, and neither the queue nor the step being planned needs its slot.
bool Scheduler::gives_way(const Sequence& sequence) const {
  return sequence.offer && sequence.offer->step <= steps_ && !sequence.reply && sequence.drawing == 0;
}

}  // namespace everkernel::detail
