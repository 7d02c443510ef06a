// DraftPlanner: which sequences have drafts in the next step, and whether that step must wait for the one before.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "runtime/decode/draft_policy.hpp"
#include "runtime/decode/sequence.hpp"

namespace everkernel::detail {

/// With a drafter, only a *matched* step has drafts: one of up to kMatchedRows rows, with no prompt among them.
class DraftPlanner {
 public:
  explicit DraftPlanner(const Sizes& sizes);

  [[nodiscard]] DraftPolicy& policy() { return policy_; }

  /// Looks at the next step, in which a sequence of the line may start or not. Returns false if the host must see the
  /// queued step's tokens first.
  bool prepare(const Line& running, bool admits);
  [[nodiscard]] bool is_matched() const { return is_matched_; }

  /// For a range that has only the row of its sequence's last token. A drafter's tokens are not known yet, and are -1.
  std::span<const std::int32_t> draft_for(StepPlan& plan, Sequence& sequence, const RowRange& range) const;

  /// For each range, once the plan has all.
  void note_range(const StepPlan& plan, Sequence& sequence, const RowRange& range) const;

 private:
  bool share_rows(const Line& running);
  [[nodiscard]] bool may_chain(const Sequence& sequence, bool drafts) const;

  const Sizes& sizes_;
  DraftPolicy policy_;
  std::vector<DraftWish> wishes_;
  bool is_matched_ = false;
};

}  // namespace everkernel::detail
