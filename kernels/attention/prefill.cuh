// Causal attention for many rows, after their append.
#pragma once

#include <kernels/attention/team_prefill.cuh>
#include <kernels/attention/warp_prefill.cuh>

namespace everkernel::detail {

#if EVERKERNEL_SM90A
template <class Variant>
struct PrefillAttention : Conditional<Variant::kSuitsTeams, TeamPrefill<Variant>, WarpPrefill<Variant>> {};
#else
template <class Variant>
struct PrefillAttention : WarpPrefill<Variant> {};
#endif

}  // namespace everkernel::detail
