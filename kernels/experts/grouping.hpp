// Checks a Grouping that a caller gave.
#pragma once

#include <everkernel/experts.hpp>

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "kernels/experts/arguments.hpp"

namespace everkernel::detail {

/// Each span is cut to the size that is used.
struct CheckedGrouping {
  /// Throws InvalidArgument.
  explicit CheckedGrouping(const Grouping& grouping);

  ChoiceShape shape;
  Span<std::int32_t> words;
  Span<const std::int32_t> live_rows;
};

/// As `exactly`, for a view that may be polled. `what` is polled only in a Grouping of few rows.
Handed<float> exactly_handed(std::string_view what, const Handed<float>& values, int rows, std::size_t width,
                             std::size_t alignment);

/// For a task that gives each warp a row at a time.
inline int warp_row_tiles(int rows, int sms) { return smaller(sms, ceil_div(rows, kStreamingThreads / 32)); }

}  // namespace everkernel::detail
