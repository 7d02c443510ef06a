#include "runtime/decode/kv_cache.hpp"

#include <algorithm>

namespace everkernel::detail {
namespace {

/// The prefix before that page must have its name.
PageContent content_of(const Sequence& sequence, int index) {
  return {index == 0 ? 0 : sequence.pages.prefixes[index - 1], sequence.items, index};
}

int length_of(const PageList& list) { return static_cast<int>(list.pages.size()); }

}  // namespace

KvCache::KvCache(const Sizes& sizes, bool share_prefixes)
    : window_(sizes.pools.back().window), page_tokens_(sizes.format.page_tokens), share_prefixes_(share_prefixes) {
  for (const PoolShape& shape : sizes.pools) pools_.emplace_back(shape.pages, page_tokens_);
}

std::size_t KvCache::pages() const {
  std::size_t sum = 0;
  for (const PagePool& pool : pools_) sum += pool.size();
  return sum;
}

std::size_t KvCache::free_pages() const {
  std::size_t sum = 0;
  for (const PagePool& pool : pools_) sum += pool.free_pages();
  return sum;
}

void KvCache::reserve(Sequence& sequence, int length, bool embeddings) {
  for (std::size_t pool = 0; pool < pools_.size(); ++pool) {
    sequence.pages.lists[pool].pages.reserve(length / page_tokens_ + 1);
    if (embeddings && share_prefixes_) pools_[pool].expect_embeddings();
  }
  sequence.pages.prefixes.reserve(length / page_tokens_);
}

// The first page that a row at `position` reads.
int KvCache::first_needed(std::size_t pool, int position) const {
  const bool slides = window_ > 0 && pool + 1 == pools_.size();
  return slides ? std::max(position - window_ + 1, 0) / page_tokens_ : 0;
}

bool KvCache::prepare(Sequence& sequence, std::uint64_t step) {
  publish(sequence, step - 1);
  slide(sequence);
  return regain_window(sequence, step) && (!share_prefixes_ || adopt_prefix(sequence, step));
}

void KvCache::slide(Sequence& sequence) {
  // The last known position is computed again if the request ends and is then continued.
  const int position = std::min(sequence.pages.computed, sequence.items.size() - 1);
  const std::size_t pool = pools_.size() - 1;
  release_before(pool, sequence.pages.lists[pool], first_needed(pool, position));
}

void KvCache::release_before(std::size_t pool, PageList& list, int index) {
  for (; list.first < index; ++list.first) pools_[pool].release(list.pages[list.first]);
}

// After a truncation the window reaches back to released pages, which may still be in the pool. One that is not
// depends on the window before it, and so on, so then all is computed again.
bool KvCache::regain_window(Sequence& sequence, std::uint64_t step) {
  PagePool& pool = pools_.back();
  PageList& list = sequence.pages.lists[pools_.size() - 1];
  while (list.first > first_needed(pools_.size() - 1, sequence.pages.computed)) {
    const std::int32_t page = share_prefixes_ ? pool.find(content_of(sequence, list.first - 1)) : PagePool::kNone;
    if (page == PagePool::kNone) {
      truncate(sequence, 0);
      break;
    }
    if (pool.completed_by(page) == step) return false;
    pool.hold(page);
    list.pages[--list.first] = page;
    list.sent = std::min(list.sent, list.first);
  }
  return true;
}

bool KvCache::adopt_prefix(Sequence& sequence, std::uint64_t step) {
  const auto start = static_cast<int>(sequence.pages.prefixes.size());
  int usable = start;
  int after_gap = 0;  // A second pool need only have the window at the end of the prefix.
  bool pending = false;
  // The last position is always computed, for its logits.
  for (PageContent content = content_of(sequence, start); (content.index + 1) * page_tokens_ < sequence.items.size();) {
    const std::int32_t page = pools_.front().find(content);
    if (page == PagePool::kNone) break;
    const std::int32_t other = pools_.size() == 1 ? page : pools_.back().find(content);
    pending = pools_.front().completed_by(page) == step ||
              (other != PagePool::kNone && pools_.back().completed_by(other) == step);
    if (pending) break;

    content.parent = pools_.front().prefix(page);
    ++content.index;
    if (other == PagePool::kNone) after_gap = content.index;
    if (first_needed(pools_.size() - 1, content.index * page_tokens_) >= after_gap) usable = content.index;
  }
  if (usable > start) adopt(sequence, usable);
  return !pending;
}

// Extends the sequence's named pages to `count`, with published ones.
void KvCache::adopt(Sequence& sequence, int count) {
  Pages& pages = sequence.pages;
  const auto start = static_cast<int>(pages.prefixes.size());
  truncate(sequence, start * page_tokens_);
  pages.computed = count * page_tokens_;
  for (std::size_t pool = 0; pool < pools_.size(); ++pool) {
    PageList& list = pages.lists[pool];
    const int first = first_needed(pool, pages.computed);
    release_before(pool, list, std::min(first, start));
    list.first = first;
    for (int index = start; index < count; ++index) {
      const std::int32_t page = list.pages.emplace_back(pools_[pool].find(content_of(sequence, index)));
      if (pool == 0) pages.prefixes.push_back(pools_[pool].prefix(page));
      if (index >= first) pools_[pool].hold(page);
    }
  }
}

bool KvCache::advance(Sequence& sequence, int end, std::vector<PageCopy>& copies) {
  Pages& pages = sequence.pages;
  const int index = pages.computed / page_tokens_;
  const bool starts_page = pages.computed % page_tokens_ == 0;
  const auto needs_page = [&](std::size_t pool) {
    return starts_page || pools_[pool].is_shared(pages.lists[pool].pages.back());
  };
  for (std::size_t pool = 0; pool < pools_.size(); ++pool) {
    if (needs_page(pool) && pools_[pool].free_pages() == 0) return false;
  }
  for (std::size_t pool = 0; pool < pools_.size(); ++pool) {
    PageList& list = pages.lists[pool];
    if (needs_page(pool)) {
      const std::int32_t page = pools_[pool].allocate();
      if (!starts_page) {
        copies.push_back({static_cast<int>(pool), page, list.pages.back()});
        pools_[pool].release(list.pages.back());
        list.pages.pop_back();
      }
      list.pages.push_back(page);
      list.sent = std::min(list.sent, index);
    }
    pools_[pool].withdraw(list.pages.back());
  }
  pages.computed = std::min(end, (index + 1) * page_tokens_);
  return true;
}

void KvCache::publish(Sequence& sequence, std::uint64_t step) {
  if (!share_prefixes_) return;
  Pages& pages = sequence.pages;
  const int full = std::min(pages.computed, sequence.items.size()) / page_tokens_;
  for (auto index = static_cast<int>(pages.prefixes.size()); index < full; ++index) {
    for (std::size_t pool = 0; pool < pools_.size(); ++pool) {
      const std::uint64_t name =
          pools_[pool].publish(pages.lists[pool].pages[index], content_of(sequence, index), step);
      if (pool == 0) pages.prefixes.push_back(name);
    }
  }
}

void KvCache::truncate(Sequence& sequence, int positions) {
  Pages& pages = sequence.pages;
  pages.computed = std::clamp(positions, 0, pages.computed);
  const int full = pages.computed / page_tokens_;
  // Only a full page can be found again.
  if (pages.lists[pools_.size() - 1].first > full) pages.computed = full * page_tokens_;
  pages.prefixes.resize(std::min<std::size_t>(pages.prefixes.size(), full));
  for (std::size_t pool = 0; pool < pools_.size(); ++pool) {
    PageList& list = pages.lists[pool];
    // From the end, so that a prefix outlives its continuations.
    for (; (length_of(list) - 1) * page_tokens_ >= pages.computed; list.pages.pop_back()) {
      if (length_of(list) > list.first) pools_[pool].release(list.pages.back());
    }
    list.first = std::min(list.first, length_of(list));
    list.sent = std::min(list.sent, length_of(list));
  }
}

void KvCache::share(const Sequence& original, Sequence& copy, int positions) {
  // If copying throws, `copy` must not list pages that it does not hold.
  copy.pages = Pages(original.pages);
  for (std::size_t pool = 0; pool < pools_.size(); ++pool) {
    const PageList& list = copy.pages.lists[pool];
    for (const std::int32_t page : std::span(list.pages).subspan(list.first)) pools_[pool].hold(page);
  }
  truncate(copy, positions);
}

void KvCache::withdraw_all() {
  for (PagePool& pool : pools_) {
    for (std::size_t page = 0; page < pool.size(); ++page) pool.withdraw(static_cast<std::int32_t>(page));
  }
}

}  // namespace everkernel::detail
