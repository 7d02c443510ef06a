// PagePool: who holds each page of a KV cache, or each recurrent state, and which prefix it ends.
#pragma once

#include <vector>

#include "runtime/decode/items.hpp"
#include "runtime/decode/state/holdings.hpp"

namespace everkernel::detail {

/// One page of a sequence's items, and the name of the prefix before it.
struct PageContent {
  std::uint64_t parent;
  const Items& items;
  int index;
  const ScopeName& scope;  ///< It counts for the first page. The names of prefixes pass it on.
};

/// A page that nobody holds keeps its prefix until it is allocated again, which happens to the least recently used.
/// Prefixes are compared by content, never by hash alone. Only `expect_embeddings` allocates.
class PagePool {
 public:
  static constexpr std::int32_t kNone = -1;

  PagePool(std::size_t pages, int page_tokens);

  /// Needed before a page with embeddings is published.
  void expect_embeddings() { embeddings_.resize(ids_.size()); }

  [[nodiscard]] std::size_t size() const { return pages_.size() - 1; }
  [[nodiscard]] std::size_t free_pages() const { return free_pages_; }
  /// How often a published page has been allocated again.
  [[nodiscard]] std::uint64_t evictions() const { return evictions_; }
  [[nodiscard]] bool is_shared(std::int32_t page) const { return pages_[page].holders > 1; }

  /// There must be a free page.
  std::int32_t allocate();
  void hold(std::int32_t page);
  void release(std::int32_t page);

  /// The page with this content, or kNone.
  [[nodiscard]] std::int32_t find(const PageContent& content) const;
  /// Lets `find` find a page that step number `step` completes, unless it finds another. Returns the prefix's name.
  std::uint64_t publish(std::int32_t page, const PageContent& content, std::uint64_t step);
  /// Undoes `publish`, before the page is written again.
  void withdraw(std::int32_t page);

  [[nodiscard]] std::uint64_t prefix(std::int32_t page) const { return pages_[page].prefix; }
  [[nodiscard]] std::uint64_t completed_by(std::int32_t page) const { return pages_[page].step; }

 private:
  struct Page {
    int holders = 0;
    std::int32_t before = 0;  // The ring of free pages.
    std::int32_t after = 0;
    std::int32_t next_in_bucket = kNone;
    // Names are never used twice, so the pages behind a withdrawn one just become unreachable.
    std::uint64_t prefix = 0;
    std::uint64_t parent = 0;
    std::uint64_t step = 0;
    std::size_t bucket = 0;
    ScopeName scope;
  };

  [[nodiscard]] std::int32_t ring_head() const { return static_cast<std::int32_t>(size()); }
  [[nodiscard]] std::size_t bucket(const PageContent& content) const;
  [[nodiscard]] std::span<const std::int32_t> ids_of(std::int32_t page) const;
  [[nodiscard]] std::span<const std::int32_t> ids_of(const PageContent& content) const;
  [[nodiscard]] bool has(std::int32_t page, const PageContent& content) const;
  void link_after(std::int32_t before, std::int32_t page);

  std::size_t page_tokens_;
  std::vector<Page> pages_;  // The last is the head of the ring.
  std::vector<std::int32_t> buckets_;
  // What published pages hold: [pages][page_tokens].
  std::vector<std::int32_t> ids_;
  std::vector<Embedding> embeddings_;
  std::size_t free_pages_ = 0;
  std::uint64_t prefixes_ = 0;
  std::uint64_t evictions_ = 0;
};

}  // namespace everkernel::detail
