// Sets memory to zero, as hand-offs need before each use.
#pragma once

#include <everkernel/task.hpp>

namespace everkernel::detail {

/// `memory` has less than 4 GiB, and its address and size are multiples of 16.
Task clear(Span<void> memory);

}  // namespace everkernel::detail
