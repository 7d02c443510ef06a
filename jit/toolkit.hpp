// Finds copies of NVRTC, each with the headers that belong to it.
#pragma once

#include <filesystem>
#include <vector>

namespace everkernel::detail {

struct Toolkit {
  std::filesystem::path nvrtc;
  std::filesystem::path builtins;  // May be empty.
  std::vector<std::filesystem::path> include_folders;
};

/// Where to look, best first. EVERKERNEL_CUDA_HOME, if set, is the only place.
std::vector<std::filesystem::path> cuda_homes(const std::filesystem::path& preferred);

/// `home` is a toolkit, a conda prefix, /usr, or the `nvidia` folder of the wheels, which may hold two major versions.
std::vector<Toolkit> toolkits_in(const std::filesystem::path& home);

}  // namespace everkernel::detail
