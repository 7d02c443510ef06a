// The primitives' CPU versions.
#pragma once

#include <everkernel/primitives/request.hpp>

#include <functional>

#include "kernels/primitives/task_arguments.hpp"

namespace everkernel::detail {

/// Each is empty if the request has a user's functor without a CPU version.
std::function<void(const SumArguments&, Tile)> sum_on_cpu(const PrimitiveRequest& request);
std::function<void(const PickArguments&, Tile)> pick_on_cpu(const PrimitiveRequest& request);

}  // namespace everkernel::detail
