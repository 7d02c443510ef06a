// The CPU version of sampling.
#pragma once

#include <everkernel/tile.hpp>

#include <functional>

#include "kernels/sampling/arguments.hpp"

namespace everkernel::detail::sampling {

/// Tiles cannot wait for each other here, so each takes whole rows.
void run_on_cpu(const SamplingArguments& arguments, Tile tile);

/// Calls `visit` with each token that a valid row could draw, in the order of their ids.
void visit_kept_tokens(const SamplingArguments& arguments, int row, const std::function<void(std::int32_t)>& visit);

}  // namespace everkernel::detail::sampling
