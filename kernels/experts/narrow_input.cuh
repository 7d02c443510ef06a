// Brings the inputs of 8 pairs into registers, as the columns of mma's B operand.
#pragma once

#include <everkernel/streaming.cuh>

#include <kernels/common/hand_off.cuh>
#include <kernels/common/mma.cuh>
#include <kernels/experts/arguments.hpp>

namespace everkernel::detail {

/// A warp holds the columns of kSlots of its units, which are every eighth of a strip.
template <class Format, int kSlots>
class PairInput {
 public:
  static constexpr int kSliceUnits = kSlots * kComputeWarps;

  /// Four lanes give the same `pair`. A negative one is zeros, and so are the columns past the end.
  __device__ void fetch(const NarrowGroupedArguments& arguments, int pair, int first_unit, unsigned thread) {
    const GroupedShape& shape = arguments.shape;
    const int first = (first_unit + thread / 32) * kUnitColumns + thread % 4 * 4;
    const auto* input = arguments.input.as<const typename Format::Number>() + first +
                        input_of(max(pair, 0), shape.choices, shape.columns, shape.input_per_choice);
    const int left = pair < 0 ? 0 : shape.columns - first;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      operands_[step] = {kMinusZeros, kMinusZeros};
      poll(operands_[step], input + place_of(step), place_of(step) < left);
    }
    const auto has_all = [&] {
      std::uint32_t missing = 0;
#pragma unroll
      for (const uint2& words : operands_) missing |= missing_in(words);
      if (all_lanes(missing == 0)) return true;
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        poll(operands_[step], input + place_of(step), !has_come(operands_[step]));
      return false;
    };
    if (arguments.input.polled()) warp_spin_until(has_all, Stall::peers);
#pragma unroll
    for (uint2& operand : operands_) {
      operand = to_operand(operand, thread % 4);
      if constexpr (Format::kHasFaintCodes)
        operand = {multiply_pairs<Bf16>(operand.x, kLift), multiply_pairs<Bf16>(operand.y, kLift)};
    }
  }

  /// What the sums are still to be multiplied by.
  static constexpr float kGain = Format::kHasFaintCodes ? 0x1p62F : 1;

  __device__ void accumulate(float (&sums)[4], const typename Format::Codes& codes, int slot) const {
#pragma unroll
    for (int first = 0; first < Format::kUnitSteps; first += Format::kGroupSteps) {
      float product[4] = {};
#pragma unroll
      for (int step = first; step < first + Format::kGroupSteps; ++step) {
        const uint2 operand = operands_[slot * Format::kUnitSteps + step];
        if constexpr (Format::kHasFaintCodes) {
          mma<Bf16>(product, codes.faint(step), operand.x, operand.y);
        } else {
          mma<typename Format::Number>(product, codes.unscaled(step), operand.x, operand.y);
        }
      }
      const float2 scales = codes.scales(first);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] += product[i] * (i < 2 ? scales.x : scales.y);
    }
  }

 private:
  static constexpr std::uint32_t kMinusZeros = 0x80008000;
  /// Twice 2^64. It makes up for half of what faint codes lack, so inputs from 2^-60 to 2^63 lose nothing.
  static constexpr std::uint32_t kLift = 0x5F805F80;
  static constexpr int kUnitColumns = Format::kUnitSteps * kBlockSide;
  static constexpr int kSteps = kSlots * Format::kUnitSteps;

  /// From the thread's first column.
  static __device__ constexpr int place_of(int step) {
    return step / Format::kUnitSteps * kComputeWarps * kUnitColumns + step % Format::kUnitSteps * kBlockSide;
  }

  uint2 operands_[kSteps] = {};  // Or ptxas would keep their registers from the start of the kernel.
};

}  // namespace everkernel::detail
