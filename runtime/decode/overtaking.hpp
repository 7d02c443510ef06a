// What keeps a sequence from starving: the oldest that is behind counts the steps in which it is overtaken.
// `arrivals` has the sequences that wait, by their rank.
#pragma once

#include "runtime/decode/sequence.hpp"

namespace everkernel::detail {

/// In so many steps a sequence may be overtaken, before it goes first in one.
inline constexpr int kPatience = 8;

/// The oldest that has been, or null.
Sequence* find_overdue(const Line& running, const Line& arrivals);

void count_overtaking(const StepPlan& plan, const Line& running, const Line& arrivals);

}  // namespace everkernel::detail
