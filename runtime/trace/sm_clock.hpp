// Turns an SM's cycles into the time that all SMs share.
#pragma once

#include <span>
#include <vector>

#include "device/protocol/layout.hpp"

namespace everkernel::detail {

struct Interval {
  std::int64_t begin;
  std::int64_t end;
};

/// When each record of a track began and ended, in nanoseconds. No interval starts before the one before it has ended.
///
/// Some GPUs step their timer only once a microsecond. An SM's cycles are exact, but each SM counts its own, at a
/// speed that changes. So this fits a line through the pairs of both for each millisecond or so, and
/// keeps it within a step of the timer.
std::vector<Interval> intervals_of(std::span<const TraceRecord> records);

}  // namespace everkernel::detail
