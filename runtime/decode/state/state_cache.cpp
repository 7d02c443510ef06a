#include "runtime/decode/state/state_cache.hpp"

#include <algorithm>

#include "runtime/decode/room.hpp"
#include "runtime/decode/state/paged_store.hpp"
#include "runtime/decode/state/recurrent_store.hpp"

namespace everkernel::detail {

StateCache::StateCache(const Sizes& sizes, bool share_prefixes)
    : paged_stores_(sizes.pools.size()), page_tokens_(sizes.page_tokens), share_prefixes_(share_prefixes) {
  for (int pool = 0; pool < std::ssize(sizes.pools); ++pool) {
    stores_.push_back(std::make_unique<PagedStore>(sizes, pool));
  }
  if (sizes.states > 0) stores_.push_back(std::make_unique<RecurrentStore>(sizes));
  after_gap_.resize(stores_.size());
}

void StateCache::count(DecoderStatistics& statistics) const {
  for (std::size_t i = 0; i < stores_.size(); ++i) {
    const PagePool& pool = stores_[i]->pool();
    (i < paged_stores_ ? statistics.pages : statistics.states) += pool.size();
    (i < paged_stores_ ? statistics.free_pages : statistics.free_states) += pool.free_pages();
    if (i < paged_stores_) statistics.evicted_pages += pool.evictions();
  }
}

std::size_t StateCache::fewest_free_units() const {
  std::size_t fewest = naming_pool().free_pages();
  for (const auto& store : stores_) fewest = std::min(fewest, store->pool().free_pages());
  return fewest;
}

void StateCache::reserve(Sequence& sequence, int length, bool embeddings) {
  for (const auto& store : stores_) {
    store->reserve(sequence.holdings, length);
    if (embeddings) store->pool().expect_embeddings();
  }
  make_room(sequence.holdings.prefixes, length / page_tokens_);
  if (!share_prefixes_ && sequence.holdings.root == 0) sequence.holdings.root = --last_root_;
}

int StateCache::positions_at_hand(const Sequence& sequence) const {
  PageContent content = content_of(sequence, static_cast<int>(sequence.holdings.prefixes.size()));
  for (; (content.index + 1) * page_tokens_ <= sequence.first_needed_row(); ++content.index) {
    const std::int32_t named = naming_pool().find(content);
    if (named == PagePool::kNone) break;
    content.parent = naming_pool().prefix(named);
  }
  return std::max(sequence.holdings.computed, content.index * page_tokens_);
}

bool StateCache::prepare(Sequence& sequence, std::uint64_t step) {
  settle(sequence, step - 1);
  return resume(sequence, step) && adopt_prefix(sequence, step);
}

void StateCache::settle(Sequence& sequence, std::uint64_t step) {
  publish(sequence, step);
  // The last known position is computed again if the turn ends and the next has no input.
  const int position = std::min(sequence.holdings.computed, sequence.items.size() - 1);
  for (const auto& store : stores_) store->slide(sequence.holdings, position);
}

bool StateCache::resume(Sequence& sequence, std::uint64_t step) {
  // Where one store goes back to, another may lack something too.
  for (int tried = -1; tried != sequence.holdings.computed;) {
    tried = sequence.holdings.computed;
    for (const auto& store : stores_) truncate(sequence, store->resumable(sequence, sequence.holdings.computed));
  }
  return std::ranges::all_of(stores_, [&](const auto& store) { return store->resume(sequence, step); });
}

bool StateCache::adopt_prefix(Sequence& sequence, std::uint64_t step) {
  const auto start = static_cast<int>(sequence.holdings.prefixes.size());
  int usable = start;
  bool pending = false;
  // A store may lack the pages before those that it needs at the end of the prefix.
  std::ranges::fill(after_gap_, 0);
  const int needed = sequence.first_needed_row();
  for (PageContent content = content_of(sequence, start); (content.index + 1) * page_tokens_ <= needed;) {
    const std::int32_t named = naming_pool().find(content);
    if (named == PagePool::kNone) break;
    const int positions = (content.index + 1) * page_tokens_;
    bool suffices = true;
    for (std::size_t i = 0; i < stores_.size(); ++i) {
      const PagePool& pool = stores_[i]->pool();
      const std::int32_t unit = i == 0 ? named : pool.find(content);
      if (unit == PagePool::kNone) after_gap_[i] = content.index + 1;
      pending |= unit != PagePool::kNone && pool.completed_by(unit) == step;
      suffices &= stores_[i]->first_needed(positions) >= after_gap_[i];
    }
    if (pending) break;

    content.parent = naming_pool().prefix(named);
    ++content.index;
    if (suffices) usable = content.index;
    sequence.holdings.known_positions = positions;
  }
  if (usable > start) adopt(sequence, usable, step);
  return !pending;
}

// Extends the sequence's named pages to so many, with published ones.
void StateCache::adopt(Sequence& sequence, int pages, std::uint64_t step) {
  Holdings& holdings = sequence.holdings;
  const auto first = static_cast<int>(holdings.prefixes.size());
  truncate(sequence, first * page_tokens_);
  for (int page = first; page < pages; ++page) {
    holdings.prefixes.push_back(naming_pool().prefix(naming_pool().find(content_of(sequence, page))));
  }
  holdings.computed = pages * page_tokens_;
  for (const auto& store : stores_) {
    store->adopt(sequence, first);
    store->resume(sequence, step);
  }
}

bool StateCache::advance(Sequence& sequence, int end, StepPlan& plan) {
  for (const auto& store : stores_) end = std::min(end, store->reach(sequence, plan.step));
  if (end == sequence.holdings.computed) return false;
  for (const auto& store : stores_) store->advance(sequence, end, plan);
  sequence.holdings.computed = end;
  return true;
}

void StateCache::describe(Sequence& sequence, const RowRange& range, StepPlan& plan) {
  for (const auto& store : stores_) store->describe(sequence.holdings, range, plan);
  publish(sequence, plan.step);
}

void StateCache::publish(Sequence& sequence, std::uint64_t step) {
  Holdings& holdings = sequence.holdings;
  const int full = std::min(holdings.computed, sequence.items.size()) / page_tokens_;
  for (auto page = static_cast<int>(holdings.prefixes.size()); page < full; ++page) {
    holdings.prefixes.push_back(naming_pool().publish(holdings.lists[0].pages[page], content_of(sequence, page), step));
    for (const auto& store : std::span(stores_).subspan(1)) store->publish(sequence, page, step);
  }
}

void StateCache::truncate(Sequence& sequence, int positions) {
  Holdings& holdings = sequence.holdings;
  positions = std::max(positions, 0);
  if (positions >= holdings.computed) return;
  holdings.computed = positions;
  holdings.drafter_computed = std::min(holdings.drafter_computed, positions);
  holdings.prefixes.resize(std::min<std::size_t>(holdings.prefixes.size(), positions / page_tokens_));
  for (const auto& store : stores_) store->truncate(holdings);
}

void StateCache::retract(Sequence& sequence, int first, int count) {
  Holdings& holdings = sequence.holdings;
  for (const auto& store : stores_) store->retract(holdings, first, count);
  if (holdings.drafter_computed > first) holdings.drafter_computed = std::max(holdings.drafter_computed - count, first);
  truncate(sequence, holdings.computed - count);
}

void StateCache::drop_last_page(Sequence& sequence) {
  truncate(sequence, (sequence.holdings.computed - 1) / page_tokens_ * page_tokens_);
}

void StateCache::share(const Sequence& original, Sequence& copy, int positions) {
  // If copying throws, `copy` must not list what it does not hold.
  copy.holdings = Holdings(original.holdings);
  for (const auto& store : stores_) store->share(copy.holdings);
  truncate(copy, positions);
}

void StateCache::withdraw_all() {
  for (const auto& store : stores_) {
    PagePool& pool = store->pool();
    for (std::size_t unit = 0; unit < pool.size(); ++unit) pool.withdraw(static_cast<std::int32_t>(unit));
  }
}

}  // namespace everkernel::detail
