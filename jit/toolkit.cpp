#include "jit/toolkit.hpp"

#include <algorithm>
#include <charconv>
#include <string>

#include "jit/os/mapped_file.hpp"
#include "jit/os/system.hpp"

namespace everkernel::detail {
namespace {

namespace fs = std::filesystem;

struct FolderLayout {
  fs::path libraries;
  std::vector<fs::path> includes;
};

std::vector<FolderLayout> layouts_of(const fs::path& home) {
  // NVIDIA's installers and conda keep a folder for each platform, and link to it or not. The last is a Jetson's.
  const char* platforms[] = {"targets/x86_64-linux", "targets/sbsa-linux", "targets/aarch64-linux"};
  std::vector<fs::path> includes{home / "include"};
  for (const char* platform : platforms) includes.push_back(home / platform / "include");

  std::vector<FolderLayout> layouts;
  for (const char* libraries : {"lib64", "lib", "lib/x86_64-linux-gnu", "lib/aarch64-linux-gnu"}) {
    layouts.push_back({home / libraries, includes});
  }
  for (const char* platform : platforms) layouts.push_back({home / platform / "lib", includes});
  // The wheels share a folder for each major version from CUDA 13 on, and had one each before.
  for (const fs::path& folder : files_in(home, "cu1")) layouts.push_back({folder / "lib", {folder / "include"}});
  layouts.push_back({home / "cuda_nvrtc/lib",
                     {home / "cuda_runtime/include", home / "cuda_nvcc/include", home / "cuda_cccl/include"}});
  return layouts;
}

/// 0 if the file does not define the macro as a number.
int macro_in(const fs::path& file, const std::string& macro) try {
  const MappedFile mapped(file);
  std::string_view text = mapped.bytes();
  const std::string definition = "#define " + macro + ' ';
  const auto at = text.find(definition);
  if (at == std::string_view::npos) return 0;
  text.remove_prefix(std::min(text.find_first_not_of(' ', at + definition.size()), text.size()));
  int value = 0;
  std::from_chars(text.data(), text.data() + text.size(), value);
  return value;
} catch (const std::system_error&) {
  return 0;
}

/// 12, 4 and 127 for libnvrtc.so.12.4.127.
std::vector<int> numbers_in_name(const fs::path& library) {
  const std::string name = library.filename();
  std::vector<int> numbers;
  for (auto dot = name.find('.'); dot != std::string::npos; dot = name.find('.', dot + 1)) {
    int number = 0;
    if (std::from_chars(&name[dot + 1], name.data() + name.size(), number).ec == std::errc{}) numbers.push_back(number);
  }
  return numbers;
}

/// A wheel's NVRTC has only the major version in its name, but its builtins have both numbers.
Toolkit identify(const fs::path& nvrtc, const std::vector<fs::path>& neighbours) {
  Toolkit toolkit{nvrtc};
  const std::vector<int> own = numbers_in_name(nvrtc);
  const bool full_name = own.size() >= 3;
  if (full_name) toolkit.version = {own[0], own[1]};
  for (const fs::path& file : neighbours) {
    const std::vector<int> numbers = numbers_in_name(file);
    if (!file.filename().string().starts_with("libnvrtc-builtins.so.") || numbers.size() < 2) continue;
    const Version version{numbers[0], numbers[1]};
    if (full_name ? version == toolkit.version
                  : (own.empty() || own[0] == version.major) && version > toolkit.version) {
      toolkit.builtins = file;
      toolkit.version = version;
    }
  }
  return toolkit;
}

void add_headers(Toolkit& toolkit, const std::vector<fs::path>& includes) {
  for (const fs::path& include : includes) {
    std::error_code error;
    const fs::path folder = fs::canonical(include, error);
    if (error || std::ranges::count(toolkit.include_folders, folder) > 0) continue;
    toolkit.include_folders.push_back(folder);
    if (toolkit.headers == Version{} && fs::exists(folder / "cooperative_groups.h", error)) {
      const int number = macro_in(folder / "cuda_runtime_api.h", "CUDART_VERSION");
      toolkit.headers = {number / 1000, number % 1000 / 10};
    }
    for (const Cccl& cccl : {cccl_in(folder / "cccl"), cccl_in(folder)}) {
      if (cccl.version > toolkit.cccl.version) toolkit.cccl = cccl;
    }
  }
}

}  // namespace

Cccl cccl_in(const fs::path& folder) {
  const int number = macro_in(folder / "cuda/std/__cccl/version.h", "CCCL_VERSION");
  return {folder, {number / 1000000, number / 1000 % 1000}};
}

std::vector<Toolkit> toolkits_in(const fs::path& home) {
  std::vector<Toolkit> toolkits;
  for (const FolderLayout& layout : layouts_of(home)) {
    const std::vector<fs::path> files = files_in(layout.libraries, "libnvrtc");
    for (const fs::path& file : files) {
      std::error_code error;
      const fs::path nvrtc = fs::canonical(file, error);
      if (error || !file.filename().string().starts_with("libnvrtc.so")) continue;
      if (std::ranges::count(toolkits, nvrtc, &Toolkit::nvrtc) > 0) continue;
      add_headers(toolkits.emplace_back(identify(nvrtc, files)), layout.includes);
    }
  }
  std::ranges::stable_sort(toolkits, std::greater{}, &Toolkit::version);
  return toolkits;
}

}  // namespace everkernel::detail
