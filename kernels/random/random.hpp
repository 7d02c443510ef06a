// Seeded random numbers, made where they are needed. Both executors give the same bits.
#pragma once

#include <everkernel/task.hpp>

#include "kernels/random/random_arguments.hpp"

namespace everkernel::detail {

/// Fills the whole rows of `output` with those of `weights` from `first_row` on.
Task fill_random(Span<Bf16> output, RandomWeights weights, std::uint32_t first_row = 0);

}  // namespace everkernel::detail
