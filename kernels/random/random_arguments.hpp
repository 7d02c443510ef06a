// The random task's arguments, and the generator that both executors use.
#pragma once

#include <everkernel/numbers.hpp>
#include <everkernel/view.hpp>

namespace everkernel::detail {

/// An endless sequence of numbers, uniform between -limit and limit, that can be entered anywhere.
struct RandomSequence {
  std::uint32_t seed;
  float limit;

  /// SplitMix64, in which the seed's low 24 bits select a stretch of 2^40 steps.
  EVERKERNEL_PORTABLE std::uint64_t bits(std::uint64_t index) const {
    std::uint64_t mixed = ((std::uint64_t{seed} << 40) + index + 1) * 0x9E3779B97F4A7C15;
    mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9;
    return (mixed ^ mixed >> 27) * 0x94D049BB133111EB;
  }

  /// Only the last product rounds, so there is nothing that a compiler could fuse and all executors agree.
  EVERKERNEL_PORTABLE float operator[](std::uint64_t index) const {
    const std::int32_t odd = static_cast<std::int32_t>(bits(index) >> 40 | 1) - (1 << 23);
    return static_cast<float>(odd) * 0x1p-23F * limit;
  }
};

/// A sequence in rows, with the outliers that trained weights have, so that it compresses no better than those. A few
/// columns are large, and a few rows small: a large row of the head would win every draw. One weight in 8192 is tiny,
/// and one in 128 in a few patches of 8 x 64.
struct RandomWeights {
  RandomSequence sequence;
  std::uint32_t columns;

  EVERKERNEL_PORTABLE float operator()(std::uint32_t row, std::uint32_t column) const {
    const std::uint64_t index = std::uint64_t{row} * columns + column;
    const std::uint32_t odds = is_one_in(4096, row / 8 * 0x10001 + column / 64 * 0x9E3779B9) ? 128 : 8192;
    const float tiny = (static_cast<std::uint32_t>(sequence.bits(index) >> 24) & (odds - 1)) == 0 ? 0x1p-20F : 1;
    return sequence[index] * (tiny * (is_one_in(2048, ~row) ? 0x1p-6F : 1) * (is_one_in(2048, column) ? 8.0F : 1));
  }

 private:
  EVERKERNEL_PORTABLE bool is_one_in(std::uint32_t odds, std::uint32_t key) const {
    const std::uint32_t mixed = (key + (sequence.seed + 1) * 0x632BE5AB) * 0x85EBCA6B;
    return (mixed ^ mixed >> 15) * 0xC2B2AE35 <= 0xFFFFFFFF / odds;
  }
};

struct RandomArguments {
  Out<Bf16> output;
  RandomWeights weights;
  std::uint32_t first_row;
  std::uint32_t rows;
};

}  // namespace everkernel::detail
