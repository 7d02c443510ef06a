// The device code that the build copied into the library.
#pragma once

#include <span>

namespace everkernel::detail {

struct BundledHeader {
  const char* name;
  const char* text;
};

std::span<const BundledHeader> bundled_headers();

}  // namespace everkernel::detail
