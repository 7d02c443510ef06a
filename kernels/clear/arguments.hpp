// The arguments of the task that sets memory to zero.
#pragma once

#include <everkernel/view.hpp>

namespace everkernel::detail {

struct ClearArguments {
  Out<void> memory;
};

}  // namespace everkernel::detail
