// StateCache: all of a model's stores as one. It names prefixes, and keeps the stores at the same position.
#pragma once

#include <memory>
#include <vector>

#include "runtime/decode/sizes.hpp"
#include "runtime/decode/state/store.hpp"

namespace everkernel::detail {

/// It tracks the memory as it will be after the queued steps. Commands run one after the other, so a unit may be given
/// away while they still name it: its next holder's step starts only when they have completed.
///
/// Only `reserve` and `share` allocate.
class StateCache {
 public:
  StateCache(const Sizes& sizes, bool share_prefixes);

  /// Fills in the sizes of the pools, what is free of them, and their evictions.
  void count(DecoderStatistics& statistics) const;

  [[nodiscard]] std::size_t fewest_free_units() const;

  /// Makes room for a sequence of `length` positions, which may have embeddings among them.
  void reserve(Sequence& sequence, int length, bool embeddings);

  /// About how many positions `prepare` would leave computed. It changes nothing.
  [[nodiscard]] int positions_at_hand(const Sequence& sequence) const;

  /// Readies the sequence for rows in `step`, the step that is being planned. It goes back to where all stores can
  /// resume, and skips as much as published units allow. Returns false if that step writes one that is worth the wait.
  bool prepare(Sequence& sequence, std::uint64_t step);

  /// Counts some more of the sequence's positions before `end` as computed by `plan`. Returns false if a pool is empty.
  bool advance(Sequence& sequence, int end, StepPlan& plan);

  /// Tells `plan` where the rows of the sequence's range read and write, and publishes what they complete.
  void describe(Sequence& sequence, const RowRange& range, StepPlan& plan);

  /// Publishes what `step` and those before it complete, and releases what no later row needs.
  void settle(Sequence& sequence, std::uint64_t step);

  /// Keeps at most `positions`.
  void truncate(Sequence& sequence, int positions);
  /// So many positions from `first` on are of wrong drafts. The rows that were planned behind them take their place.
  void retract(Sequence& sequence, int first, int count);
  void drop_last_page(Sequence& sequence);

  /// Lets `copy`, which holds nothing, hold the first `positions` of `original` too.
  void share(const Sequence& original, Sequence& copy, int positions);

  /// Forgets every prefix, when what the memory holds is in doubt.
  void withdraw_all();

 private:
  [[nodiscard]] PagePool& naming_pool() const { return stores_.front()->pool(); }
  void publish(Sequence& sequence, std::uint64_t step);
  bool resume(Sequence& sequence, std::uint64_t step);
  bool adopt_prefix(Sequence& sequence, std::uint64_t step);
  void adopt(Sequence& sequence, int pages, std::uint64_t step);

  std::vector<std::unique_ptr<StateStore>> stores_;  // The paged ones first.
  std::vector<int> after_gap_;                       // For each, while a prefix is looked up.
  std::size_t paged_stores_;
  int page_tokens_;
  bool share_prefixes_;
  // Roots count down, and so never meet the names of other prefixes.
  std::uint64_t last_root_ = 0;
};

}  // namespace everkernel::detail
