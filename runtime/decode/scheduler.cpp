#include "runtime/decode/scheduler.hpp"

#include <everkernel/sampling.hpp>

#include <fmt/core.h>

#include <algorithm>

namespace everkernel::detail {
namespace {

void remove(Scheduler::Sequences& from, const Sequence& sequence) {
  std::erase_if(from, [&](const auto& other) { return other.get() == &sequence; });
}

}  // namespace

Scheduler::Scheduler(const Model& model, const DecoderOptions& options)
    : runner_(model, options), cache_(runner_.pages(), options.share_prefixes) {
  for (int index = 0; index < kMaxFlights; ++index) {
    flights_[index].index = index;
    flights_[index].rows.reserve(kStepRows);
    flights_[index].page_copies.reserve(kStepRows);
    flights_[index].tickets.reserve(kStepRows);
  }
}

DecoderStatistics Scheduler::statistics() const {
  return {.steps = steps_,
          .rows = rows_,
          .pages_taken = pages_taken_,
          .requests = running_.size(),
          .pages = cache_.pool().size(),
          .free_pages = cache_.pool().free_pages()};
}

void Scheduler::start(Sequence& sequence, const Items& input, Settings settings) {
  // So that no token allocates.
  runner_.prepare(settings);
  sequence.items.reserve(settings.length_limit);
  sequence.pages.held.reserve(settings.length_limit / kPageTokens + 1);
  sequence.pages.prefixes.reserve(settings.length_limit / kPageTokens);

  finish(sequence, Finish::cancelled);
  remove(resting_, sequence);
  running_.push_back(sequence.shared_from_this());
  sequence.items.append(input);
  sequence.settings = std::move(settings);
  sequence.finish.reset();
  sequence.error = nullptr;
  sequence.finish_told = false;
  sequence.last_answer_was_empty = true;
}

void Scheduler::finish(Sequence& sequence, Finish reason, std::exception_ptr error) {
  if (sequence.finish) return;
  sequence.finish = reason;
  sequence.error = std::move(error);
  ++sequence.epoch;
  sequence.drawing = 0;
  sequence.offer.reset();
  sequence.reply.reset();
  release_slot(sequence);
  // The device skips the row of a stop token, and to continue takes the last position's logits anyway.
  cache_.truncate(sequence, sequence.items.size() - 1);
  cache_.publish(sequence, steps_);
  if (!sequence.pages.held.empty()) resting_.push_back(sequence.shared_from_this());
  remove(running_, sequence);
  announce(sequence);
}

void Scheduler::rewind(Sequence& sequence, int length) {
  finish(sequence, Finish::cancelled);
  sequence.items.truncate(length);
  sequence.unread.drop_from(length);
  cache_.truncate(sequence, length - 1);
  if (sequence.pages.held.empty()) remove(resting_, sequence);
}

void Scheduler::clone(const Sequence& original, Sequence& copy) {
  copy.items = original.items;
  cache_.share(original, copy, original.items.size() - 1);
}

void Scheduler::answer(Sequence& sequence, const Answer& answer) {
  const Settings& settings = sequence.settings;
  std::optional<Offer>& offer = sequence.offer;
  sequence.last_answer_was_empty = !answer.token && answer.allowed.empty();

  if (answer.token && !settings.reports() && !settings.sampling.use_counts) {
    // The device has nothing to add to this token, so it is input like any other.
    offer.reset();
    append(sequence, {.id = *answer.token});
  } else if (sequence.last_answer_was_empty && offer && offer->drawn) {
    const Offer guess = *std::exchange(offer, std::nullopt);
    if (guess.result) return accept(sequence, *guess.result);
    for (int i = 0; i < queued_; ++i) {
      if (queued(i).forward && queued(i).step == guess.step) queued(i).rows[guess.row].role = Role::draw;
    }
    ++sequence.drawing;
  } else {
    sequence.reply_mask.assign(answer.allowed.begin(), answer.allowed.end());
    if (!settings.allowed.empty()) {
      for (std::size_t i = 0; i < answer.allowed.size(); ++i) sequence.reply_mask[i] &= settings.allowed[i];
    }
    sequence.reply = {.forced_token = answer.token.value_or(-1), .masked = !answer.allowed.empty()};
  }
}

const std::vector<Ticket>* Scheduler::oldest_tickets() const {
  return queued_ == 0 ? nullptr : &flights_[oldest_].tickets;
}

void Scheduler::land_oldest() {
  const Flight& flight = queued(0);
  for (int i = 0; i < std::ssize(flight.rows); ++i) {
    const Row& row = flight.rows[i];
    if (!row.is_wanted() || row.role == Role::none) continue;
    Sequence& sequence = *row.sequence;
    if (row.role == Role::last) {
      finish(sequence, Finish::length);
      continue;
    }
    if (flight.forward) runner_.read_draft(flight, i);
    if (row.role == Role::draw) {
      --sequence.drawing;
      accept(sequence, runner_.result(flight, i));
    } else if (sequence.offer && sequence.offer->step == flight.step) {
      sequence.offer->result = runner_.result(flight, i);
    }
  }
  pop_oldest();
}

void Scheduler::fail_queued(const std::exception_ptr& error) {
  for (; queued_ > 0; pop_oldest()) {
    for (const Row& row : queued(0).rows) {
      if (row.is_wanted()) finish(*row.sequence, Finish::failed, error);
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
  queued(0).rows.clear();
  queued(0).page_copies.clear();
  queued(0).tickets.clear();
  oldest_ = (oldest_ + 1) % kMaxFlights;
  --queued_;
}

void Scheduler::accept(Sequence& sequence, const SamplingResult& result) {
  if (result.error != SamplingError::none) {
    const Error error(
        fmt::format("No token can be chosen for position {}. {}", sequence.items.size(), describe(result.error)));
    return finish(sequence, Finish::failed, std::make_exception_ptr(error));
  }
  Token token{.id = result.token,
              .log_probability = result.log_probability,
              .top = {result.top, result.top + result.top_count}};
  if (sequence.settings.keep_logits) token.logits = std::move(sequence.draft.logits);
  if (sequence.settings.keep_hidden) token.hidden = std::move(sequence.draft.hidden);
  append(sequence, std::move(token));
}

void Scheduler::append(Sequence& sequence, Token token) {
  const std::int32_t id = token.id;
  sequence.unread.push(sequence.items.size(), std::move(token));
  sequence.items.append(id);
  announce(sequence);
  if (std::ranges::count(sequence.settings.stop_ids, id) > 0) {
    finish(sequence, Finish::stop);
  } else if (sequence.items.size() == sequence.settings.length_limit) {
    finish(sequence, Finish::length);
  }
}

void Scheduler::announce(Sequence& sequence) {
  if (sequence.listener.expired() || std::exchange(sequence.has_news, true)) return;
  news_.push_back(sequence.shared_from_this());
}

void Scheduler::release_slot(Sequence& sequence) {
  if (sequence.slot >= 0) slots_[sequence.slot] = nullptr;
  sequence.slot = -1;
  sequence.slot_loaded = false;
}

}  // namespace everkernel::detail
