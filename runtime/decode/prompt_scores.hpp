// Which rows of a range score a prompt, and where their scores go.
#pragma once

#include <exception>
#include <span>

#include "runtime/decode/sequence.hpp"

namespace everkernel::detail {

/// Asks for the scores of the range's rows that have had none. Rows that are computed again have.
void plan_scores(Sequence& sequence, RowRange& range);

/// Returns the error of the first row that has no score.
std::exception_ptr keep_scores(Sequence& sequence, const RowRange& range, std::span<const SamplingResult> scores);

}  // namespace everkernel::detail
