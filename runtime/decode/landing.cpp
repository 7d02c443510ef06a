// How the Scheduler gives a step's results, and the callers' Answers, to the sequences.
#include <algorithm>

#include "runtime/decode/scheduler.hpp"

namespace everkernel::detail {

void Scheduler::answer(Sequence& sequence, const Answer& answer) {
  sequence.unread.make_room_for(1);
  sequence.reply_mask.assign(answer.allowed.begin(), answer.allowed.end());
  const Settings& settings = sequence.settings;
  sequence.last_answer_was_empty = !answer.token && answer.allowed.empty();

  if (answer.token && !settings.reports() && !settings.sampling.use_counts) {
    // The device has nothing to add to this token, so it is input like any other.
    sequence.offer = Offer::none;
    append(sequence, {.id = *answer.token});
  } else if (sequence.last_answer_was_empty && sequence.offer == Offer::token) {
    take_offer(sequence);
  } else {
    if (!settings.allowed.empty()) {
      for (std::size_t i = 0; i < answer.allowed.size(); ++i) sequence.reply_mask[i] &= settings.allowed[i];
    }
    sequence.reply = {.forced_token = answer.token.value_or(-1), .masked = !answer.allowed.empty()};
  }
}

// The token that was drawn ahead counts, now or when its step lands.
void Scheduler::take_offer(Sequence& sequence) {
  const Choices& choices = sequence.choices;
  sequence.offer = Offer::none;
  if (choices.landed) return accept(sequence, sequence.outcomes[choices.accepted]);
  for (int i = 0; i < queued_; ++i) {
    if (!queued(i).forward || queued(i).step != choices.step) continue;
    Run& run = *std::ranges::find(queued(i).runs, &sequence, [](const Run& each) { return each.sequence.get(); });
    run.role = Role::draw;
    run.outcome = choices.accepted;
  }
  ++sequence.drawing;
}

const std::vector<Ticket>* Scheduler::oldest_tickets() const {
  return queued_ == 0 ? nullptr : &flights_[oldest_].tickets;
}

bool Scheduler::land_oldest() {
  const Flight& flight = queued(0);
  // All that can run out of memory comes first, and may be done again.
  for (const Run& run : flight.runs) {
    if (!run.is_wanted()) continue;
    runner_.read_outcomes(flight, run);
    run.sequence->unread.make_room_for(run.choices);
  }

  bool drafts_itself = false;
  for (const Run& run : flight.runs) {
    if (!run.is_wanted()) continue;
    Sequence& sequence = *run.sequence;
    if (flight.forward && sequence.choices.step == flight.step) sequence.choices.landed = true;
    if (run.role == Role::last) finish(sequence, Finish::length);
    if (run.role != Role::draw) continue;

    --sequence.drawing;
    accept(sequence, sequence.outcomes[run.outcome]);
    if (sequence.settings.lock_step != LockStep::off) continue;
    // Behind each drafted token that was right lies an offer, which gets an empty Answer.
    while (sequence.offer == Offer::token) take_offer(sequence);
    if (sequence.offer == Offer::logits) sequence.reply = Reply{};
    drafts_itself |= sequence.settings.speculate > 0;
  }
  pop_oldest();
  return drafts_itself && queued_ == 0;
}

void Scheduler::accept(Sequence& sequence, Outcome& outcome) {
  if (outcome.error) return finish(sequence, Finish::failed, outcome.error);
  Token& from = outcome.token;
  Token token{.id = from.id, .log_probability = from.log_probability, .top = std::move(from.top)};
  if (sequence.settings.keep_logits) token.logits = std::move(from.logits);
  if (sequence.settings.keep_hidden) token.hidden = std::move(from.hidden);
  append(sequence, std::move(token));
}

void Scheduler::append(Sequence& sequence, Token token) {
  const std::int32_t id = token.id;
  sequence.unread.push(sequence.items.size(), std::move(token));
  sequence.items.append(id);
  sequence.draft.follow(id);
  announce(sequence);

  // A draw depends on the logits, the seed and the position alone. So behind a drafted token that equals the one
  // drawn, the step has computed just what the next step would have.
  Choices& choices = sequence.choices;
  if (choices.has_more() && choices.draft[choices.accepted] == id) {
    ++choices.accepted;
    ++counts_.accepted;
    sequence.offer = choices.all_drawn ? Offer::token : Offer::logits;
  } else if (choices.has_more()) {
    drop_choices(sequence);
  }

  if (std::ranges::count(sequence.settings.stop_ids, id) > 0) {
    finish(sequence, Finish::stop);
  } else if (sequence.items.size() == sequence.settings.length_limit) {
    finish(sequence, Finish::length);
  }
}

void Scheduler::fail_queued(const std::exception_ptr& error) {
  for (; queued_ > 0; pop_oldest()) {
    for (const Run& run : queued(0).runs) {
      if (run.is_wanted()) finish(*run.sequence, Finish::failed, error);
    }
  }
  for (const auto& sequence : resting_) cache_.truncate(*sequence, 0);
  resting_.clear();
  for (const auto& sequence : running_) {
    cache_.truncate(*sequence, 0);
    release_slot(*sequence);
  }
  cache_.withdraw_all();
  runner_.reset();
}

void Scheduler::pop_oldest() {
  Flight& flight = queued(0);
  flight.rows = flight.choices = 0;
  flight.runs.clear();
  flight.page_copies.clear();
  flight.tickets.clear();
  oldest_ = (oldest_ + 1) % kMaxFlights;
  --queued_;
  ++ended_flights_;
}

}  // namespace everkernel::detail
