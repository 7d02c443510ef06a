// A norm that adds to the residual stream, and takes part in hand-offs.
#pragma once

#include <everkernel/task.hpp>

#include "kernels/norm/add_normed_arguments.hpp"

namespace everkernel::detail {

/// For views of exactly the sizes that the arguments name.
Task add_normed(const AddNormedArguments& arguments);

}  // namespace everkernel::detail
