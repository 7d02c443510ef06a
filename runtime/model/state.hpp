// What the copies of a Model share.
#pragma once

#include "runtime/model/config.hpp"
#include "runtime/model/weights.hpp"

namespace everkernel::detail {

struct ModelState {
  Runtime runtime;
  Config config;
  Buffer<std::byte> memory;
  Weights weights;
};

}  // namespace everkernel::detail
