// The sort task's CPU version.
#pragma once

#include <everkernel/tile.hpp>

#include "kernels/sort/task_arguments.hpp"

namespace everkernel::detail {

using SortOnCpu = void (*)(const SortTaskArguments& arguments, Tile tile);

SortOnCpu sort_on_cpu(int key_bytes, sort::KeyKind kind, int value_bytes);

}  // namespace everkernel::detail
