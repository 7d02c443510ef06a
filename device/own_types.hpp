// Tells the library's task types from a user's. Both follow one contract, but only a user's can hold a surprise.
#pragma once

#include <everkernel/task.hpp>

#include <algorithm>

namespace everkernel::detail {

inline bool is_built_in(const TypeRecord& type) { return type.definition.name.starts_with("everkernel::detail::"); }

/// Also those that hold a user's functor.
inline bool is_librarys(const TypeRecord& type) { return type.definition.name.starts_with("everkernel::"); }

/// The view that counts a task's tiles, or null.
inline const ViewField* tile_count_of(const TypeRecord& type) {
  const auto found = std::ranges::find(type.layout.views, Access::tile_count, &ViewField::access);
  return found != type.layout.views.end() ? &*found : nullptr;
}

/// See EVERKERNEL_DYNAMIC. The library's own tiles are even, and ask for no iteration.
inline bool needs_dynamic_kernel(const TypeRecord& type) {
  return !is_built_in(type) || tile_count_of(type) != nullptr;
}

}  // namespace everkernel::detail
