// What a task between the logits and the sampler is told about each row. See DecoderOptions::before_sampling.
#pragma once

#include <everkernel/portable.hpp>

namespace everkernel {

struct LogitsRow {
  /// The index, in its sequence, of the token that the row's logits choose. Negative if they choose none: leave them.
  std::int32_t position;
  /// The token before that one, or -1 if an embedding stands there.
  std::int32_t previous_token;
  /// RequestOptions::tag.
  std::uint64_t tag;
};

}  // namespace everkernel
