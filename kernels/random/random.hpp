// Seeded random numbers, made where they are needed. Both executors give the same bits.
#pragma once

#include <everkernel/task.hpp>

#include "kernels/random/random_arguments.hpp"

namespace everkernel::detail {

/// output[i] becomes sequence[first + i].
Task fill_random(Span<Bf16> output, RandomSequence sequence, std::uint64_t first = 0);

}  // namespace everkernel::detail
