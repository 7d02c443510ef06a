#include "jit/os/nvidia.hpp"

namespace everkernel::detail {
namespace {

constexpr const char* kWslDriver = "usr/lib/wsl/lib/libcuda.so.1";

bool is_there(const std::filesystem::path& path) {
  std::error_code error;
  return std::filesystem::exists(path, error);
}

}  // namespace

std::optional<SharedLibrary> open_driver_library(std::string& error, const std::filesystem::path& root) {
  // Under WSL2 only the library from Windows works, and a Linux driver package would come before it.
  if (is_there(root / kWslDriver)) return SharedLibrary::open(root / kWslDriver, error);
  if (const auto library = SharedLibrary::open("libcuda.so.1", error)) return library;
  // A Jetson's folders, of which the loader in a container may not know.
  for (const char* folder : {"usr/lib/aarch64-linux-gnu/nvidia", "usr/lib/aarch64-linux-gnu/tegra"}) {
    if (is_there(root / folder / "libcuda.so.1")) return SharedLibrary::open(root / folder / "libcuda.so.1", error);
  }
  return std::nullopt;
}

bool has_gpu_device_node(const std::filesystem::path& root) {
  // WSL2 has one node for the GPUs of all makers.
  return is_there(root / "dev/nvidiactl") || is_there(root / "dev/nvgpu") || is_there(root / "dev/nvhost-gpu") ||
         (is_there(root / "dev/dxg") && is_there(root / kWslDriver));
}

}  // namespace everkernel::detail
