// Brings a narrow group's input into registers as mma's B operand, a batch of columns ahead of its use.
#pragma once

#include <kernels/experts/jobs.cuh>

namespace everkernel::detail {

/// Four lanes read one pair's input. Columns past its end are zeros, and so are all of a negative pair.
template <class Number>
class PairInput {
 public:
  static constexpr int kSteps = 16;
  static constexpr int kColumns = kSteps * kBlockSide;

  __device__ PairInput(const GroupedArguments& arguments, int pair, unsigned lane)
      : next_(arguments.input.as<const Number>() + arguments.input_of(max(pair, 0)) + lane % 4 * 4),
        left_(pair < 0 ? 0 : arguments.shape.columns - static_cast<int>(lane % 4 * 4)),
        place_(lane % 4),
        polled_(arguments.input.polled()) {
    request();
  }

  /// The next batch.
  __device__ void take(uint2 (&operands)[kSteps]) {
    if (polled_) warp_spin_until([&] { return has_all(); }, Stall::peers);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) operands[step] = to_operand(raw_[step], place_);
    next_ += kColumns;
    left_ -= kColumns;
    request();
  }

 private:
  __device__ bool is_inside(int step) const { return step * kBlockSide < left_; }
  __device__ bool lacks(int step) const { return is_inside(step) && !has_come(raw_[step]); }

  __device__ void request() {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) raw_[step] = {};
    if (polled_) return poll_missing();
      // All warps of all SMs may want the same row, so they share it through L1.
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (is_inside(step)) raw_[step] = *reinterpret_cast<const uint2*>(next_ + step * kBlockSide);
    }
  }

  __device__ void poll_missing() {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) poll(raw_[step], next_ + step * kBlockSide, lacks(step));
  }

  __device__ bool has_all() {
    bool any = false;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) any |= lacks(step);
    if (all_lanes(!any)) return true;
    poll_missing();
    return false;
  }

  const Number* next_;
  int left_;  // Columns from `next_` to the row's end.
  unsigned place_;
  bool polled_;
  uint2 raw_[kSteps];
};

}  // namespace everkernel::detail
