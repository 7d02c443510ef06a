// StateStore: one kind of memory in which a model keeps what it knows of a sequence's past.
#pragma once

#include "runtime/decode/sequence.hpp"
#include "runtime/decode/state/page_pool.hpp"
#include "runtime/decode/step_plan.hpp"

namespace everkernel::detail {

/// A store hands out the units of its pool: pages of keys and values, or recurrent states. Units are published under
/// the page of tokens that they end with, and can be found again after their release, until they are reused.
///
/// Stores know nothing of each other. The StateCache keeps them all at Holdings::computed. Only `reserve` allocates.
class StateStore {
 public:
  StateStore(std::size_t units, int page_tokens) : pool_(units, page_tokens), page_tokens_(page_tokens) {}
  StateStore(const StateStore&) = delete;
  StateStore& operator=(const StateStore&) = delete;
  virtual ~StateStore() = default;

  [[nodiscard]] PagePool& pool() { return pool_; }

  /// Makes room for a sequence of `length` positions.
  virtual void reserve(Holdings& holdings, int length) const = 0;

  /// To go on from `positions`, the end of a page, it needs the units of the pages from this one on.
  [[nodiscard]] virtual int first_needed(int positions) const = 0;
  /// The most positions, up to so many, from which the sequence can go on with what it holds or can find again.
  [[nodiscard]] virtual int resumable(const Sequence& sequence, int positions) const = 0;
  /// Holds again what the computed positions need. Returns false if `step` writes some of it.
  virtual bool resume(Sequence& sequence, std::uint64_t step) = 0;
  /// The sequence has skipped its pages from `first` on, whose needed units are published. `resume` follows.
  virtual void adopt(Sequence& sequence, int first) = 0;

  /// Where the next `advance` may end at the latest; at the computed positions if it needs a unit and none is free.
  [[nodiscard]] virtual int reach(const Sequence& sequence, std::uint64_t step) const = 0;
  /// Gives the sequence what `plan` writes for its positions from the computed ones to `end`.
  virtual void advance(Sequence& sequence, int end, StepPlan& plan) = 0;
  /// Tells `plan` where the rows of the sequence's range read and write.
  virtual void describe(Holdings& holdings, const RowRange& range, StepPlan& plan) const = 0;

  /// Offers the unit of a full page to others. `step` completes it at the latest.
  virtual void publish(const Sequence& sequence, int page, std::uint64_t step) = 0;
  /// Releases what only rows before `position` need.
  virtual void slide(Holdings& holdings, int position) = 0;
  /// Releases what lies beyond the computed positions.
  virtual void truncate(Holdings& holdings) = 0;
  /// So many positions from `first` on were computed in vain, and the later ones move back. `truncate` follows.
  virtual void retract(Holdings& /*holdings*/, int /*first*/, int /*count*/) {}
  /// Counts one more holder of all that a copy of some Holdings lists.
  virtual void share(const Holdings& copy) = 0;

 protected:
  [[nodiscard]] int page_tokens() const { return page_tokens_; }
  [[nodiscard]] const PagePool& units() const { return pool_; }

 private:
  PagePool pool_;
  int page_tokens_;
};

/// The prefix before that page must have its name.
inline PageContent content_of(const Sequence& sequence, int page) {
  const Holdings& holdings = sequence.holdings;
  return {page == 0 ? holdings.root : holdings.prefixes[page - 1], sequence.items, page, holdings.scope};
}

}  // namespace everkernel::detail
