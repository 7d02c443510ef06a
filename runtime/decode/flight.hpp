// Flight: one planned step, from its submit until its results have been handed out.
#pragma once

#include <everkernel/command.hpp>

#include "runtime/decode/kv_cache.hpp"

namespace everkernel::detail {

/// Two steps, and room for two draws that lock-step adds.
inline constexpr int kMaxFlights = 4;

/// What a run is for, besides filling the KV cache.
enum class Role : std::uint8_t {
  none,
  last,   ///< The request ends with it.
  offer,  ///< Its logits wait for the caller's Answer.
  draw,   ///< They choose the next token.
};

/// The rows of one sequence in a step.
struct Run {
  [[nodiscard]] bool is_wanted() const { return sequence->epoch == epoch; }

  std::shared_ptr<Sequence> sequence;
  std::uint32_t epoch;
  int position;  ///< Of the first row.
  int rows;
  Role role = Role::none;
  /// The choice of the step before that draws the only row's token, or -1 if the host knows the tokens.
  int follows = -1;
  int choices = 0;  ///< So many rows at the end have their logits computed.
  int first_choice = 0;
  int draws = 0;    ///< So many choices at the start are drawn from.
  int outcome = 0;  ///< Which of the sequence's outcomes is the token of Role::draw.
  Reply reply{};
};

struct Flight {
  int index = 0;           ///< Below kMaxFlights, and different for all that are queued.
  std::uint64_t step = 0;  ///< Counts forward passes.
  bool forward = true;     ///< If not, only the sampler runs, on the logits that `step` left.
  int rows = 0;            ///< Of a forward pass, like `choices`.
  int choices = 0;
  std::vector<Run> runs;
  std::vector<PageCopy> page_copies;
  std::vector<Ticket> tickets;  ///< The step's own command, and the transfers around it.
};

}  // namespace everkernel::detail
