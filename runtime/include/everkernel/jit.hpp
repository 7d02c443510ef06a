// Tools around the compiler of the resident kernel. See docs/jit.md.
#pragma once

#include <everkernel/options.hpp>

#include <string>
#include <string_view>
#include <vector>

namespace everkernel {

/// Reads a list like "80,86", "sm_89; sm_90a" or "8.9 12.0", or "all" for every supported architecture. Repeats are
/// dropped. Throws InvalidArgument if it is empty, or an entry is no architecture or older than sm_80.
std::vector<int> parse_architectures(std::string_view list);

struct DoctorReport {
  bool can_compile = false;
  /// The driver, the GPUs, each NVRTC and why it was taken or not, the cache, a test compile, and what to fix.
  std::string text;
};

/// Examines what a Runtime with these options would compile with. It compiles for the GPU, or for `compile_for` or
/// `check_architecture` if one is set, or else for sm_80. That takes seconds. Problems are reported, not thrown.
DoctorReport doctor(const RuntimeOptions& options = {});

}  // namespace everkernel
