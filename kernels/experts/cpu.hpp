// The CPU versions of the experts' tasks. A row's result depends neither on the other rows nor on their number.
#pragma once

#include "kernels/experts/arguments.hpp"
#include "kernels/gemm/cpu.hpp"

namespace everkernel::detail {

void route_on_cpu(const RouteArguments& arguments, Tile tile);
void group_on_cpu(const GroupArguments& arguments, Tile tile);
void round_on_cpu(DataType type, const RoundArguments& arguments, Tile tile);
/// The columns of `types` do not count.
void gather_on_cpu(const GatherArguments& arguments, Tile tile);
void grouped_gemm_on_cpu(GemmTypes types, const NarrowGroupedArguments& arguments, Tile tile);
void grouped_gemm_on_cpu(GemmTypes types, const WideGroupedArguments& arguments, Tile tile);
void mix_on_cpu(const MixArguments& arguments, Tile tile);

}  // namespace everkernel::detail
