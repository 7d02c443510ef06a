// Reads what NVRTC and ptxas wrote.
#pragma once

#include <span>
#include <string>

#include "jit/kernel_source.hpp"

namespace everkernel::detail {

struct Resources {
  int registers;
  int static_shared_bytes;
  int stack_bytes;
  int spill_bytes;
  bool serialised_wgmma;
};

Resources resources_in(const std::string& log);

/// The largest number that stands before `words`, or 0.
int largest_before(std::string_view text, std::string_view words);

/// The message for a failed compile. It begins with the place in the type's own files that led to the first error.
std::string explain_failure(const std::string& log, std::span<const Variant> variants);

}  // namespace everkernel::detail
