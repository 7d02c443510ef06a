// A GEMM that is linked to its neighbours in a Graph.
#pragma once

#include <everkernel/gemm.hpp>

#include "kernels/links.hpp"

namespace everkernel::detail {

inline int outputs_of(const PackedMatrix& matrix) { return matrix.gated ? matrix.rows / 2 : matrix.rows; }

enum class GemmKind : std::uint8_t { narrow, medium, wide };

GemmKind kind_of(const Gemm& gemm);

/// One tile then takes all rows, so each output follows from the whole input.
bool can_poll(const Gemm& gemm);
bool can_hand_off(const Gemm& gemm);

bool can_take_tiled(const Gemm& gemm);
bool can_give_tiled(const Gemm& gemm);

/// The taker's input is then the giver's `normed`, tiled and in the weights' type, and it keeps its norm.
bool can_take_normed(const Gemm& gemm);
bool can_give_normed(const Gemm& gemm);

std::size_t normed_bytes(int rows, int columns);

/// As `gemm`. With Links::matches_one_row, it must have no scratch.
std::vector<Task> linked_gemm(const Gemm& gemm, const Links& links);

}  // namespace everkernel::detail
