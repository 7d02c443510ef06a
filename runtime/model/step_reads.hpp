// How many bytes of weights a step reads.
#pragma once

#include <cstddef>

#include "runtime/model/state.hpp"

namespace everkernel::detail {

/// ModelInfo::step_weight_bytes. Only compressed matrices need to have memory.
std::size_t count_step_bytes(const Config& config, const Weights& weights);

/// As Model::expert_reads.
ExpertReads read_tallies(const ModelState& model, int rows);

}  // namespace everkernel::detail
