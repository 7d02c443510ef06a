// Where the build and the installation put things. jit/cccl.cmake gives this file its macros.
#include "jit/os/system.hpp"
#include "jit/search.hpp"

/// A program that uses the CMake package compiles location.cpp from it, which defines this as its own path.
extern "C" __attribute__((weak)) const char* const everkernel_package_file;

namespace everkernel::detail {

std::filesystem::path build_cuda_home() { return EVERKERNEL_BUILD_CUDA_HOME; }

std::vector<std::filesystem::path> own_cccl_folders() {
  std::vector<std::filesystem::path> folders;
  // In the Python package; or in a prefix, seen from bin/, lib/ or lib/<platform>/.
  if (const std::filesystem::path own = own_folder(); !own.empty()) {
    folders = {own / "cccl", own.parent_path() / EVERKERNEL_INSTALLED_CCCL};
    if (own.parent_path().filename() == "lib") folders.push_back(own / "../.." / EVERKERNEL_INSTALLED_CCCL);
  }
  if (&everkernel_package_file != nullptr) {
    folders.push_back(std::filesystem::path(everkernel_package_file).replace_filename("cccl"));
  }
  if (const std::filesystem::path built = EVERKERNEL_BUILD_CCCL; !built.empty()) folders.push_back(built);
  return folders;
}

}  // namespace everkernel::detail
