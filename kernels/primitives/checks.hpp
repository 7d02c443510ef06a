// What a primitive's task refuses.
#pragma once

#include <everkernel/primitives/request.hpp>

namespace everkernel::detail {

/// Throws InvalidArgument, with the primitive's name and those of its arguments.
void check_request(const PrimitiveRequest& request);

}  // namespace everkernel::detail
