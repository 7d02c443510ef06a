// Tells the library's task types from a user's. Both follow one contract, but only a user's can hold a surprise.
#pragma once

#include <everkernel/task.hpp>

namespace everkernel::detail {

inline bool is_built_in(const TypeRecord& type) { return type.definition.name.starts_with("everkernel::detail::"); }

}  // namespace everkernel::detail
