// StepCost: how long a step will take, from the model's shapes and the device. It reads no clock, since a step's width
// decides its rounding, and the same calls must give the same bits. See docs/scheduler.md.
#pragma once

#include <everkernel/model.hpp>

namespace everkernel::detail {

/// What the ranges of a step add up to. A key is one position of one layer's cache.
struct StepLoad {
  int rows = 0;
  int scored_rows = 0;
  int ranges = 0;
  int most_rows = 0;       ///< Of any range.
  double most_keys = 0;    ///< That any row reads.
  double narrow_keys = 0;  ///< Read by all the query tiles of a step of up to kMaxRows rows.
  double wide_keys = 0;    ///< The same for a wider step.
};

/// Times are in seconds. By default, nothing takes any.
class StepCost {
 public:
  StepCost() = default;
  StepCost(const ModelInfo& model, const DeviceInfo& device);

  /// `load`, and so many rows of one sequence from `position` on.
  [[nodiscard]] StepLoad with(StepLoad load, int position, int rows, int scored_rows = 0) const;
  [[nodiscard]] double seconds(const StepLoad& load) const;

 private:
  [[nodiscard]] double keys_at(double position) const;
  [[nodiscard]] double weights_for(int rows) const;

  int sms_ = 1;
  int kv_heads_ = 1;
  int group_ = 1;
  int global_layers_ = 0;
  int window_layers_ = 0;
  int window_ = 0;

  double narrow_latency_ = 0;
  double wide_latency_ = 0;
  double weights_ = 0;        // To read those that one row needs.
  double other_experts_ = 0;  // To read the rest.
  double chosen_share_ = 0;   // Of the experts, by one row.
  double row_products_ = 0;
  double row_traffic_ = 0;
  double scored_row_ = 0;
  double narrow_key_ = 0;
  double wide_key_ = 0;
  double state_ = 0;          // To read one and write the next.
  double recurrent_row_ = 0;  // The rows of a range follow each other.
};

}  // namespace everkernel::detail
