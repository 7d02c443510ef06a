// Reads what a CUDA installation holds from its files, without loading any of them.
#pragma once

#include <filesystem>
#include <vector>

#include "jit/architectures.hpp"

namespace everkernel::detail {

/// The first that compiles the library's own tasks; and the first whose warp algorithms all compile under NVRTC.
inline constexpr Version kOldestCccl{2, 7};
inline constexpr Version kRecentCccl{3, 0};

/// libcu++ and CUB.
struct Cccl {
  std::filesystem::path folder{};
  Version version{};
};

/// Its version is unknown if the folder holds none.
Cccl cccl_in(const std::filesystem::path& folder);

struct Toolkit {
  std::filesystem::path nvrtc{};
  std::filesystem::path builtins{};  // May be empty.
  Version version{};                 // Of NVRTC, if the files' names tell.
  std::vector<std::filesystem::path> include_folders{};
  Version headers{};  // Unknown if there are none.
  Cccl cccl{};
};

/// Each NVRTC in a toolkit, a conda prefix, /usr, or the `nvidia` folder of the wheels; the newest first.
std::vector<Toolkit> toolkits_in(const std::filesystem::path& home);

}  // namespace everkernel::detail
