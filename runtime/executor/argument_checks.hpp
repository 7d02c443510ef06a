// Refuses a task's misaligned views, and names views in errors.
#pragma once

#include <everkernel/task.hpp>

#include <span>
#include <string>

namespace everkernel::detail {

/// As "`pos`", or, since C++ gives no names, "view 2 (at byte 40 of the arguments)".
std::string describe_view(const TypeRecord& type, std::size_t offset);

/// Throws InvalidArgument if one of the type's `views` is not empty and not aligned for its elements.
void require_aligned(const TypeRecord& type, std::span<const ViewField> views, const void* arguments);

}  // namespace everkernel::detail
