#include "jit/toolkit.hpp"

#include <algorithm>
#include <string>

#include "jit/os/system.hpp"

namespace everkernel::detail {
namespace {

namespace fs = std::filesystem;

struct Layout {
  const char* libraries;
  std::vector<const char*> includes;
};

/// The last, in name order, of the folder's files that start with `prefix`; or nothing.
fs::path find_file(const fs::path& folder, const std::string& prefix) {
  fs::path found;
  std::error_code error;
  for (const auto& entry : fs::directory_iterator(folder, error)) {
    if (entry.path().filename().string().starts_with(prefix)) found = std::max(found, entry.path());
  }
  return found;
}

bool any_has(const std::vector<fs::path>& folders, const char* header) {
  std::error_code error;
  return std::ranges::any_of(folders, [&](const fs::path& folder) { return fs::exists(folder / header, error); });
}

}  // namespace

std::vector<fs::path> cuda_homes(const fs::path& preferred) {
  if (const auto home = environment("EVERKERNEL_CUDA_HOME")) return {*home};
  std::vector<fs::path> homes;
  const auto add = [&](const fs::path& home) {
    if (!home.empty() && std::ranges::find(homes, home) == homes.end()) homes.push_back(home);
  };
  add(preferred);
  for (const char* name : {"CUDA_HOME", "CUDA_PATH"}) add(environment(name).value_or(""));
  for (const char* home : {EVERKERNEL_BUILD_CUDA_HOME, "/usr/local/cuda", "/opt/cuda", "/usr"}) add(home);
  return homes;
}

std::vector<Toolkit> toolkits_in(const fs::path& home) {
  const Layout layouts[] = {
      {"lib64", {"include"}},
      {"lib", {"include", "targets/x86_64-linux/include", "targets/sbsa-linux/include"}},
      {"lib/x86_64-linux-gnu", {"include"}},
      {"cu13/lib", {"cu13/include"}},
      {"cuda_nvrtc/lib", {"cuda_cccl/include", "cuda_runtime/include", "cuda_nvcc/include"}},
  };
  std::vector<Toolkit> toolkits;
  for (const Layout& layout : layouts) {
    const fs::path libraries = home / layout.libraries;
    Toolkit toolkit{find_file(libraries, "libnvrtc.so"), find_file(libraries, "libnvrtc-builtins.so"), {}};
    for (const char* include : layout.includes) {
      for (const fs::path& folder : {home / include / "cccl", home / include}) {
        std::error_code error;
        if (fs::is_directory(folder, error)) toolkit.include_folders.push_back(folder);
      }
    }
    const auto& folders = toolkit.include_folders;
    if (!toolkit.nvrtc.empty() && any_has(folders, "cuda/atomic") && any_has(folders, "cooperative_groups.h")) {
      toolkits.push_back(std::move(toolkit));
    }
  }
  return toolkits;
}

}  // namespace everkernel::detail
