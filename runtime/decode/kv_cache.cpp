#include "runtime/decode/kv_cache.hpp"

#include <algorithm>

namespace everkernel::detail {
namespace {

/// The first page whose prefix has no name yet.
PageContent next_content(const Sequence& sequence) {
  const std::vector<std::uint64_t>& prefixes = sequence.pages.prefixes;
  return {prefixes.empty() ? 0 : prefixes.back(), sequence.items, static_cast<int>(prefixes.size())};
}

}  // namespace

bool KvCache::adopt_prefix(Sequence& sequence, std::uint64_t step) {
  if (!share_prefixes_) return true;
  Pages& pages = sequence.pages;
  publish(sequence, step - 1);
  // The last position is always computed, for its logits.
  while ((pages.computed / kPageTokens + 1) * kPageTokens < sequence.items.size()) {
    const std::int32_t page = pool_.find(next_content(sequence));
    if (page == PagePool::kNone) break;
    if (pool_.completed_by(page) == step) return false;
    pool_.hold(page);
    truncate(sequence, pages.computed / kPageTokens * kPageTokens);
    pages.held.push_back(page);
    pages.prefixes.push_back(pool_.prefix(page));
    pages.computed += kPageTokens;
  }
  return true;
}

bool KvCache::advance(Sequence& sequence, std::vector<PageCopy>& copies) {
  Pages& pages = sequence.pages;
  const bool starts_page = pages.computed % kPageTokens == 0;
  if (starts_page || pool_.is_shared(pages.held.back())) {
    if (pool_.free_pages() == 0) return false;
    const std::int32_t page = pool_.allocate();
    if (!starts_page) {
      copies.push_back({page, pages.held.back()});
      pool_.release(pages.held.back());
      pages.held.pop_back();
    }
    pages.held.push_back(page);
  }
  pool_.withdraw(pages.held.back());
  ++pages.computed;
  return true;
}

void KvCache::publish(Sequence& sequence, std::uint64_t step) {
  if (!share_prefixes_) return;
  Pages& pages = sequence.pages;
  const auto full = static_cast<std::size_t>(std::min(pages.computed, sequence.items.size()) / kPageTokens);
  while (pages.prefixes.size() < full) {
    pages.prefixes.push_back(pool_.publish(pages.held[pages.prefixes.size()], next_content(sequence), step));
  }
}

void KvCache::truncate(Sequence& sequence, int positions) {
  Pages& pages = sequence.pages;
  pages.computed = std::clamp(positions, 0, pages.computed);
  pages.prefixes.resize(std::min<std::size_t>(pages.prefixes.size(), pages.computed / kPageTokens));
  // From the end, so that a prefix outlives its continuations.
  while (std::ssize(pages.held) * kPageTokens >= pages.computed + kPageTokens) {
    pool_.release(pages.held.back());
    pages.held.pop_back();
  }
}

void KvCache::share(const Sequence& original, Sequence& copy, int positions) {
  copy.pages = original.pages;
  for (const std::int32_t page : copy.pages.held) pool_.hold(page);
  truncate(copy, positions);
}

void KvCache::withdraw_all() {
  for (std::size_t page = 0; page < pool_.size(); ++page) pool_.withdraw(static_cast<std::int32_t>(page));
}

}  // namespace everkernel::detail
