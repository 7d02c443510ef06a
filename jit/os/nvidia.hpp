// Where systems keep NVIDIA's driver. `root` stands for "/".
#pragma once

#include "jit/os/system.hpp"

namespace everkernel::detail {

/// Nothing, and the reason in `error`, if there is none that loads.
std::optional<SharedLibrary> open_driver_library(std::string& error, const std::filesystem::path& root = "/");

/// Whether the system shows this process an NVIDIA GPU, usable or not.
bool has_gpu_device_node(const std::filesystem::path& root = "/");

}  // namespace everkernel::detail
