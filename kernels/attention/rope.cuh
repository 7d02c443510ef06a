// One element of a head on its way through RoPE. The loads come first, so that they need not wait for the position.
#pragma once

#include <everkernel/view.hpp>

#include <kernels/common/activations.cuh>

namespace everkernel::detail {

template <int kHeadDim>
class RopeElement {
 public:
  /// Zero.
  RopeElement() = default;

  /// `head` is the head's index in `qkv`. With no frequencies, or unless `turns`, the element passes unchanged.
  __device__ RopeElement(Activations<const float> qkv, int head, int dimension, const In<float>& frequencies,
                         bool turns)
      : own_(qkv.load(head + dimension)) {
    if (!turns || frequencies.empty()) return;
    const bool upper = dimension >= kHeadDim / 2;
    partner_ = qkv.load(head + dimension + (upper ? -kHeadDim / 2 : kHeadDim / 2));
    frequency_ = frequencies[upper ? dimension - kHeadDim / 2 : dimension];
    sign_ = upper ? 1 : -1;
  }

  __device__ float at(int position) const {
    // The fast sine is accurate only within a turn, and the exact one needs a stack. 2 pi is split in two so that
    // taking whole turns off loses nothing.
    const float angle = static_cast<float>(position) * frequency_;
    const float turns = rintf(angle * 0.15915494F);
    const float rest = fmaf(turns, 1.7484555e-7F, fmaf(turns, -6.2831855F, angle));
    return sign_ == 0 ? own_ : own_ * __cosf(rest) + sign_ * partner_ * __sinf(rest);
  }

 private:
  float own_ = 0;
  float partner_ = 0;
  float frequency_ = 0;
  float sign_ = 0;
};

}  // namespace everkernel::detail
