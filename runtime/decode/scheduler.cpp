#include "runtime/decode/scheduler.hpp"

#include <algorithm>

namespace everkernel::detail {
namespace {

void remove(Scheduler::Sequences& from, const Sequence& sequence) {
  std::erase_if(from, [&](const auto& other) { return other.get() == &sequence; });
}

}  // namespace

Scheduler::Scheduler(const Model& model, const DecoderOptions& options)
    : sizes_(model, options), runner_(model, options, sizes_), cache_(sizes_, options.share_prefixes) {
  for (int index = 0; index < kMaxFlights; ++index) {
    flights_[index].index = index;
    flights_[index].runs.reserve(kSlots);
    flights_[index].page_copies.reserve(kMaxPools * kSlots);
    flights_[index].tickets.reserve(Courier::kMaxTickets);
  }
}

DecoderStatistics Scheduler::statistics() const {
  DecoderStatistics statistics = counts_;
  statistics.requests = running_.size();
  statistics.pages = cache_.pages();
  statistics.free_pages = cache_.free_pages();
  return statistics;
}

bool Scheduler::wants_steps() const {
  return !std::ranges::all_of(running_, [](const auto& sequence) { return sequence->waits_for_answer(); });
}

void Scheduler::start(Sequence& sequence, const Items& input, Settings settings) {
  // Memory for all that follows, so that a lack of it changes nothing, and neither a token nor the end allocates.
  runner_.prepare(settings);
  cache_.reserve(sequence, settings.length_limit, input.has_embeddings());
  sequence.items.reserve(settings.length_limit, input);
  sequence.draft.reserve(settings.speculate);
  sequence.expect_draft(settings.speculate);
  make_room(running_, running_.size() + 1);
  make_room(resting_, resting_.size() + running_.size() + 1);
  make_room(news_, news_.size() + running_.size() + 1);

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
  sequence.offer = Offer::none;
  sequence.reply.reset();
  sequence.draft.clear();
  release_slot(sequence);
  // The device skips the row of a stop token, and to continue takes the last position's logits anyway.
  drop_choices(sequence);
  cache_.publish(sequence, counts_.steps);
  cache_.slide(sequence);
  if (sequence.pages.computed > 0) resting_.push_back(sequence.shared_from_this());
  remove(running_, sequence);
  announce(sequence);
}

void Scheduler::rewind(Sequence& sequence, int length) {
  finish(sequence, Finish::cancelled);
  sequence.items.truncate(length);
  sequence.unread.drop_from(length);
  cache_.truncate(sequence, length - 1);
  if (sequence.pages.computed == 0) remove(resting_, sequence);
}

void Scheduler::clone(const Sequence& original, Sequence& copy) {
  copy.items = original.items;
  cache_.share(original, copy, original.items.size() - 1);
}

// The next run starts at the last known position.
void Scheduler::drop_choices(Sequence& sequence) {
  sequence.choices.drafted = sequence.choices.accepted;
  cache_.truncate(sequence, sequence.items.size() - 1);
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
