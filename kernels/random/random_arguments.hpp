// The random task's arguments, and the generator that both executors use.
#pragma once

#include <everkernel/numbers.hpp>
#include <everkernel/view.hpp>

namespace everkernel::detail {

/// An endless sequence of numbers, uniform between -limit and limit, that can be entered anywhere.
struct RandomSequence {
  std::uint32_t seed;
  float limit;

  /// SplitMix64, in which the seed's low 24 bits select a stretch of 2^40 steps. Only the last product rounds, so there
  /// is nothing that a compiler could fuse and all executors agree.
  EVERKERNEL_PORTABLE float operator[](std::uint64_t index) const {
    std::uint64_t bits = ((std::uint64_t{seed} << 40) + index + 1) * 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    const std::int32_t odd = static_cast<std::int32_t>(bits >> 40 | 1) - (1 << 23);
    return static_cast<float>(odd) * 0x1p-23F * limit;
  }
};

struct RandomArguments {
  Out<Bf16> output;
  RandomSequence sequence;
  std::uint64_t first;
};

}  // namespace everkernel::detail
