// KvCache: gives sequences their pages, shares the pages of a common prefix, and copies a shared page before a write.
#pragma once

#include "runtime/decode/page_pool.hpp"
#include "runtime/decode/sequence.hpp"

namespace everkernel::detail {

struct PageCopy {
  std::int32_t to;
  std::int32_t from;
};

/// It tracks the cache as it will be after the queued steps. Commands run one after the other, so a page may be given
/// away while they still name it: its next holder's step starts only when they have completed.
class KvCache {
 public:
  KvCache(std::size_t pages, bool share_prefixes) : pool_(pages), share_prefixes_(share_prefixes) {}

  [[nodiscard]] const PagePool& pool() const { return pool_; }

  /// Skips as much of the sequence as published pages hold. Returns false if the next of them is being computed by
  /// `step`, the step that is being planned, and so is worth waiting for.
  bool adopt_prefix(Sequence& sequence, std::uint64_t step);

  /// Counts the sequence's next position as computed. Returns false if that needs a free page and there is none.
  bool advance(Sequence& sequence, std::vector<PageCopy>& copies);

  /// Offers the sequence's full pages to others. `step` completes them at the latest.
  void publish(Sequence& sequence, std::uint64_t step);

  /// Keeps at most `positions`.
  void truncate(Sequence& sequence, int positions);

  /// Lets `copy`, which has no pages, hold the first `positions` of `original` too.
  void share(const Sequence& original, Sequence& copy, int positions);

  /// Forgets every prefix, when what the pages hold is in doubt.
  void withdraw_all();

 private:
  PagePool pool_;
  bool share_prefixes_;
};

}  // namespace everkernel::detail
