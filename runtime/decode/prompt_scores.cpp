#include "runtime/decode/prompt_scores.hpp"

#include <everkernel/sampling.hpp>

#include <fmt/core.h>

#include <algorithm>

namespace everkernel::detail {

void plan_scores(Sequence& sequence, RowRange& range) {
  if (!sequence.scores()) return;
  range.first_scored = sequence.next_scored;
  const int end = std::min(range.position + range.rows, sequence.options.prompt_length - 1);
  range.scored_rows = std::max(end - range.first_scored, 0);
  sequence.next_scored += range.scored_rows;
}

std::exception_ptr keep_scores(Sequence& sequence, const RowRange& range, std::span<const SamplingResult> scores) {
  for (int row = 0; row < range.scored_rows; ++row) {
    const int position = range.first_scored + row + 1;
    const SamplingResult& score = scores[row];
    if (sequence.items.ids()[position] < 0) {
      sequence.turn->score_at(position) = {.id = -1};
    } else if (score.error == SamplingError::none) {
      sequence.turn->score_at(position) = {
          score.token, score.log_probability, {score.top, score.top + score.top_count}};
    } else {
      return std::make_exception_ptr(
          Error(fmt::format("Position {} cannot be scored. {}", position, describe(score.error))));
    }
  }
  return nullptr;
}

}  // namespace everkernel::detail
