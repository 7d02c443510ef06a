// Flight: one planned step, from its submit until its results have been handed out.
#pragma once

#include <everkernel/command.hpp>

#include "runtime/decode/kv_cache.hpp"

namespace everkernel::detail {

/// Two steps, and room for two draws that lock-step adds.
inline constexpr int kMaxFlights = 4;

/// What a row's logits are for.
enum class Role : std::uint8_t {
  none,   ///< The row only fills the KV cache.
  last,   ///< The same, and the request ends with it.
  offer,  ///< They wait for the caller's Answer.
  draw,   ///< They choose the next token.
};

struct Row {
  [[nodiscard]] bool is_wanted() const { return sequence && sequence->epoch == epoch; }

  std::shared_ptr<Sequence> sequence{};  ///< Null for an unused row.
  std::uint32_t epoch = 0;
  int position = 0;
  Role role = Role::none;
  bool samples = false;
  /// The row of the step before that draws this row's token, or -1 if the host knows the token.
  int follows = -1;
  Reply reply{};
};

struct Flight {
  int index = 0;           ///< Below kMaxFlights, and different for all that are queued.
  std::uint64_t step = 0;  ///< Counts forward passes.
  bool forward = true;     ///< If not, only the sampler runs, on the logits that `step` left.
  std::vector<Row> rows;
  std::vector<PageCopy> page_copies;
  std::vector<Ticket> tickets;  ///< The step's own command, and the transfers around it.
};

}  // namespace everkernel::detail
