#include "runtime/executor/argument_checks.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "runtime/graph/regions.hpp"

namespace everkernel::detail {

std::string describe_view(const TypeRecord& type, std::size_t offset) {
  const ArgumentLayout& layout = type.layout;
  const auto named = std::ranges::find(layout.fields, offset, &NamedField::offset);
  if (named != layout.fields.end()) return fmt::format("`{}`", named->name);
  const auto view = std::ranges::find(layout.views, offset, &ViewField::offset);
  if (view == layout.views.end()) return "a view that is none of its arguments";
  return fmt::format("view {} (at byte {} of the arguments)", view - layout.views.begin(), offset);
}

void require_aligned(const TypeRecord& type, std::span<const ViewField> views, const void* arguments) {
  for (const ViewField& view : views) {
    const Region region = region_of(view, arguments);
    if (view.alignment <= 1 || (region.begin & (view.alignment - 1)) == 0 || region.empty()) continue;
    throw InvalidArgument(fmt::format(
        "In a task of type {}, {} is misaligned: it starts at {:#x}, and its elements must be aligned to {} bytes.",
        type.definition.name, describe_view(type, view.offset), region.begin, view.alignment));
  }
}

}  // namespace everkernel::detail
