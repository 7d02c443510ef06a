#include "kernels/experts/grouping.hpp"

#include <fmt/core.h>

#include "kernels/built_in.hpp"

namespace everkernel {
namespace detail {

static_assert(kMostHandedRows == kNarrowRows);

CheckedGrouping::CheckedGrouping(const Grouping& grouping)
    : shape{grouping.rows, grouping.choices, grouping.experts}, live_rows(grouping.live_rows.slice(0, 1)) {
  // So that the logits and the words of the groups can be counted in an int.
  constexpr int kMostRows = 1 << 21;
  require_range("Grouping::rows", shape.rows, 1, kMostRows);
  require_range("Grouping::experts", shape.experts, 1, kMostExperts);
  words = exactly("Grouping::memory", grouping.memory, shape.rows * grouping_row_bytes(shape.choices), 16)
              .as<std::int32_t>();
}

Handed<float> exactly_handed(std::string_view what, const Handed<float>& values, int rows, std::size_t width,
                             std::size_t alignment) {
  if (values.polled() && rows > kMostHandedRows) {
    throw InvalidArgument(fmt::format("{} can be polled only for up to {} rows.", what, kMostHandedRows));
  }
  const Span<const float> all(values.data(), values.bytes() / sizeof(float));
  return {exactly(what, all, rows * width, alignment), values.polled()};
}

}  // namespace detail

std::size_t grouping_row_bytes(int choices) {
  using Groups = detail::Groups<std::int32_t>;
  detail::require_range("Grouping::choices", choices, 1, kMostChoices);
  return sizeof(std::int32_t) * (Groups::kHeadWords + Groups::kPairWords * choices);
}

}  // namespace everkernel
