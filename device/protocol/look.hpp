// One look at a word in device memory for which an SM waits.
#pragma once

#include <device/protocol/atomics.hpp>
#include <device/protocol/layout.hpp>

namespace everkernel::detail {

/// Returns its value, and has acquired that if `is_ready` holds for it. An acquire empties the SM's L1 cache, so a
/// block that waits beside others first looks without one.
template <class T, class Predicate>
EVERKERNEL_PORTABLE T look_at(const T& word, [[maybe_unused]] Predicate is_ready) {
  if constexpr (kSharesSm) {
    if (const T seen = load_relaxed(word); !is_ready(seen)) return seen;
  }
  return load_acquire(word);
}

EVERKERNEL_PORTABLE std::uint32_t look_for(const std::uint32_t& word, std::uint32_t target) {
  return look_at(word, [&](std::uint32_t seen) { return reached(seen, target); });
}

}  // namespace everkernel::detail
