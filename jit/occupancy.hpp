// Decides how many blocks of a kernel share an SM.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "jit/kernel_source.hpp"
#include "jit/nvrtc.hpp"

namespace everkernel::detail {

/// Where registers are scarce, ptxas spills a few that are seldom used, such as those that live through a whole tile.
inline constexpr int kHarmlessSpillBytes = 128;

/// A comment with all that the choice depends on, and that the kernel's source does not show.
std::string occupancy_inputs(std::span<const Variant> variants, const Target& target);

/// Whether its registers and its use of its Tile decide what it allows.
bool is_judged_by_its_code(const Variant& variant);

/// A grid type that has not agreed to more tiles than SMs runs on the first so many blocks, and sees them as its grid.
bool has_smaller_grid(const Variant& variant);

/// The macro that makes a type run in passes, if its `source_alone` shows a plain loop over its share. Else it is
/// empty.
std::string passes_macro(const Variant& variant, const NvrtcResult& alone);

/// Whether the PTX that was made with that macro is of no use.
bool refuses_passes(std::string_view ptx);

/// Compiles the `source_alone` of each of the variants with these numbers.
using CompileAlone = std::function<std::vector<NvrtcResult>(std::span<const std::size_t>)>;

/// The most blocks that the types allow, if one of a user's gains from them. It leaves `shared_bytes` open.
Occupancy plan_occupancy(std::span<const Variant> variants, const Target& target, const CompileAlone& compile_alone);

/// The dynamic shared memory that a block needs for the type in this PTX, if so many `blocks` can have it.
std::optional<int> fitting_shared_bytes(std::string_view ptx, const Target& target, int blocks);

}  // namespace everkernel::detail
