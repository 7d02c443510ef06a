// KvCache: gives sequences their pages, shares the pages of a common prefix, copies a shared page before a write, and
// takes back those that have left a window.
#pragma once

#include "runtime/decode/page_pool.hpp"
#include "runtime/decode/sequence.hpp"

namespace everkernel::detail {

struct PageCopy {
  int pool;
  std::int32_t to;
  std::int32_t from;
};

/// It tracks the cache as it will be after the queued steps. Commands run one after the other, so a page may be given
/// away while they still name it: its next holder's step starts only when they have completed.
///
/// Only `reserve` and `share` allocate.
class KvCache {
 public:
  KvCache(const Sizes& sizes, bool share_prefixes);

  [[nodiscard]] std::size_t pages() const;
  [[nodiscard]] std::size_t free_pages() const;

  /// Makes room for a sequence of `length` positions, which may have embeddings among them.
  void reserve(Sequence& sequence, int length, bool embeddings);

  /// Readies the sequence for rows in `step`, the step that is being planned: skips as much of it as published pages
  /// hold, and gives it just the pages of its window. Returns false if that step computes a page that is worth the
  /// wait.
  bool prepare(Sequence& sequence, std::uint64_t step);

  /// Counts the sequence's positions before `end` as computed, or as many as its page takes. Returns false if that
  /// needs a free page and there is none.
  bool advance(Sequence& sequence, int end, std::vector<PageCopy>& copies);

  /// Offers the sequence's full pages to others. `step` completes them at the latest.
  void publish(Sequence& sequence, std::uint64_t step);

  /// After `publish`, releases the pages that have left the window. No row that is being planned may need them.
  void slide(Sequence& sequence);

  /// Keeps at most `positions`.
  void truncate(Sequence& sequence, int positions);
  void drop_last_page(Sequence& sequence) {
    truncate(sequence, (sequence.pages.computed - 1) / page_tokens_ * page_tokens_);
  }

  /// Lets `copy`, which has no pages, hold the first `positions` of `original` too.
  void share(const Sequence& original, Sequence& copy, int positions);

  /// Forgets every prefix, when what the pages hold is in doubt.
  void withdraw_all();

 private:
  [[nodiscard]] int first_needed(std::size_t pool, int position) const;
  void release_before(std::size_t pool, PageList& list, int index);
  bool regain_window(Sequence& sequence, std::uint64_t step);
  bool adopt_prefix(Sequence& sequence, std::uint64_t step);
  void adopt(Sequence& sequence, int count);

  std::vector<PagePool> pools_;  // The first names the prefixes. Only the last can have a window.
  int window_;
  int page_tokens_;
  bool share_prefixes_;
};

}  // namespace everkernel::detail
