// RecurrentStore: the states of a model's recurrent blocks. A state cannot be cut short as pages can, so a sequence
// goes back only to a snapshot. A state is written once, into a free unit, and so is shared without a copy.
//
//   positions    0       16      32      48   53 54 55 56
//                |-------|-------|-------|----|--|--|--|
//   prompt       ====================
//   tokens                           ============
//   held                                      *  *  *  *    before the last token, and after each row beyond it
//   published                    o       o                  the ends of the prompt's last page and of the latest ones
#pragma once

#include "runtime/decode/sizes.hpp"
#include "runtime/decode/state/store.hpp"

namespace everkernel::detail {

class RecurrentStore final : public StateStore {
 public:
  explicit RecurrentStore(const Sizes& sizes) : StateStore(sizes.states, sizes.page_tokens) {}

  void reserve(Holdings& holdings, int length) const override;
  [[nodiscard]] int first_needed(int positions) const override;
  [[nodiscard]] int resumable(const Sequence& sequence, int positions) const override;
  bool resume(Sequence& sequence, std::uint64_t step) override;
  void adopt(Sequence& sequence, int first) override;
  [[nodiscard]] int reach(const Sequence& sequence, std::uint64_t step) const override;
  void advance(Sequence& sequence, int end, StepPlan& plan) override;
  void describe(Holdings& holdings, const RowRange& range, StepPlan& plan) const override;
  void publish(const Sequence& sequence, int page, std::uint64_t step) override;
  void slide(Holdings& holdings, int position) override;
  void truncate(Holdings& holdings) override;
  void retract(Holdings& holdings, int first, int count) override;
  void share(const Holdings& copy) override;

 private:
  [[nodiscard]] bool is_worth_keeping(const Sequence& sequence, int positions) const;
  [[nodiscard]] bool needs_state(const Sequence& sequence, std::uint64_t step) const;
};

}  // namespace everkernel::detail
