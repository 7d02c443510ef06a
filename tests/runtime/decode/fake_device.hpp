// FakeDevice: carries out a Scheduler's plans without a model. All that it keeps of a prefix, in a page or in a
// recurrent state, is a hash of its tokens and its scope, so it notices any row that reads what it should not.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "runtime/decode/scheduler.hpp"

namespace everkernel::test {

/// Of a preset with compressed weights.
detail::StepCost cost_on_h100(const char* preset);

class FakeDevice {
 public:
  static constexpr int kTokens = 4;

  explicit FakeDevice(const detail::Sizes& sizes);

  /// The token that its "model" puts after these.
  static std::int32_t token_after(std::span<const std::int32_t> ids);
  /// The score that it gives to any token after these.
  static float score_after(std::span<const std::int32_t> ids);

  void run(const detail::StepPlan& plan);
  [[nodiscard]] std::span<const detail::RangeResult> results(const detail::StepPlan& plan) const {
    return results_[plan.index];
  }

 private:
  std::uint64_t& cached(int pool, int slot, int position);
  void check_past(const detail::RowRange& range);
  void run_range(const detail::StepPlan& plan, const detail::RowRange& range, int first_row,
                 const std::vector<std::int32_t>& sampled_before);

  detail::Sizes sizes_;
  std::vector<std::vector<std::uint64_t>> caches_;  // [pool][page][page_tokens]
  std::vector<std::vector<std::int32_t>> tables_;   // [pool][slot][pages_per_slot]
  std::vector<std::uint64_t> states_;
  std::vector<std::int32_t> sampled_;  // For each logit row of the latest step.
  bool has_logits_ = false;
  std::array<std::vector<SamplingResult>, detail::kMaxPlans> samples_;
  std::array<std::vector<SamplingResult>, detail::kMaxPlans> scores_;
  std::array<std::vector<detail::RangeResult>, detail::kMaxPlans> results_;
};

}  // namespace everkernel::test
