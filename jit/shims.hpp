// The generated headers that make CCCL behave alike under every NVRTC.
#pragma once

#include <map>
#include <string>

#include "jit/toolkit.hpp"

namespace everkernel::detail {

inline constexpr const char* kPreambleName = "everkernel_preamble.cuh";

/// What comes before the source.
std::string preamble(const Cccl& cccl, const Target& target);

/// By name, headers that take the place of those that cannot work in a task, and say why.
std::map<std::string, std::string> refused_headers(const Cccl& cccl);

}  // namespace everkernel::detail
