// Decides how many blocks of a kernel share an SM.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>

#include "jit/kernel_source.hpp"
#include "jit/nvrtc.hpp"

namespace everkernel::detail {

/// Where registers are scarce, ptxas spills a few that are seldom used, such as those that live through a whole tile.
inline constexpr int kHarmlessSpillBytes = 128;

/// A comment with all that the choice depends on, and that the kernel's source does not show.
std::string occupancy_inputs(std::span<const Variant> variants, const Target& target);

/// The most blocks that the types allow, if one of a user's gains from them. It leaves `shared_bytes` open.
/// `compile_alone` compiles the `source_alone` of the variant with this number.
Occupancy plan_occupancy(std::span<const Variant> variants, const Target& target,
                         const std::function<NvrtcResult(std::size_t)>& compile_alone);

/// The dynamic shared memory that a block needs for the types in this PTX, if so many `blocks` can have it.
std::optional<int> fitting_shared_bytes(std::string_view ptx, const Target& target, int blocks);

}  // namespace everkernel::detail
