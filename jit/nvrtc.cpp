#include "jit/nvrtc.hpp"

#include <everkernel/error.hpp>

#include <fmt/core.h>
#include <nvrtc.h>

#include <algorithm>
#include <memory>

#include "jit/bundled_headers.hpp"

#define NVRTC(function) library_.find<decltype(&(function))>(#function)

namespace everkernel::detail {
namespace {

// NVRTC has no standard headers. These few let one file declare an argument struct for both sides.
constexpr const char* kIntegers = R"(#pragma once
#include <cuda/std/cstddef>
#include <cuda/std/cstdint>
namespace std {
using ::cuda::std::int8_t, ::cuda::std::int16_t, ::cuda::std::int32_t, ::cuda::std::int64_t, ::cuda::std::intptr_t;
using ::cuda::std::uint8_t, ::cuda::std::uint16_t, ::cuda::std::uint32_t, ::cuda::std::uint64_t, ::cuda::std::uintptr_t;
using ::cuda::std::size_t, ::cuda::std::ptrdiff_t;
}
)";
constexpr const char* kSameIntegers = "#include <cstdint>\n";
constexpr BundledHeader kStandIns[] = {
    {"cstdint", kIntegers}, {"cstddef", kSameIntegers}, {"stdint.h", kSameIntegers}, {"stddef.h", kSameIntegers}};

}  // namespace

Nvrtc::Nvrtc(Toolkit toolkit, SharedLibrary library, int architecture)
    : toolkit_(std::move(toolkit)), library_(library), architecture_(architecture) {
  if (const auto version = NVRTC(nvrtcVersion)) version(&major_, &minor_);
}

Nvrtc Nvrtc::find(const std::filesystem::path& preferred_home, int architecture, int driver_major) {
  std::string tried;
  for (const auto& home : cuda_homes(preferred_home)) {
    const std::vector<Toolkit> toolkits = toolkits_in(home);
    if (toolkits.empty()) tried += fmt::format("\n  {} has no NVRTC with its headers.", home.string());
    for (const Toolkit& toolkit : toolkits) {
      std::string why;
      // A wheel's NVRTC cannot find its builtins by itself.
      if (!toolkit.builtins.empty()) SharedLibrary::open(toolkit.builtins, why);
      if (const auto library = SharedLibrary::open(toolkit.nvrtc, why)) {
        Nvrtc nvrtc(toolkit, *library, architecture);
        why = nvrtc.why_unfit(driver_major);
        if (why.empty()) return nvrtc;
      }
      tried += fmt::format("\n  {}: {}", toolkit.nvrtc.string(), why);
    }
  }
  throw CompileError(fmt::format(
      "Found no NVRTC that can compile for sm_{}.{}\nInstall a CUDA toolkit or NVIDIA's wheels (see docs/install.md), "
      "or point EVERKERNEL_CUDA_HOME at one.",
      architecture, tried));
}

std::string Nvrtc::why_unfit(int driver_major) const {
  if (std::pair(major_, minor_) < std::pair(12, 8)) {
    return fmt::format("version {}.{} is too old; 12.8 is the first that serves.", major_, minor_);
  }
  if (driver_major != 0 && major_ > driver_major) {
    return fmt::format("version {}.{} is too new for a CUDA {} driver.", major_, minor_, driver_major);
  }
  int count = 0;
  NVRTC(nvrtcGetNumSupportedArchs)(&count);
  std::vector<int> supported(count);
  NVRTC(nvrtcGetSupportedArchs)(supported.data());
  if (std::ranges::count(supported, architecture_) > 0) return "";
  return fmt::format("version {}.{} does not know this architecture.", major_, minor_);
}

std::vector<std::string> Nvrtc::options() const {
  std::vector<std::string> options{
      fmt::format("--gpu-architecture=sm_{}{}", architecture_, architecture_ >= 90 ? "a" : ""), "--std=c++20",
      "-default-device", "--ptxas-options=-v"};
  // NVRTC's own cache drops the report on registers and spills.
  if (std::pair(major_, minor_) >= std::pair(12, 9)) options.emplace_back("--no-cache");
  return options;
}

std::string Nvrtc::identity() const {
  std::error_code error;
  std::string text = fmt::format("{}.{} {}", major_, minor_, std::filesystem::file_size(toolkit_.nvrtc, error));
  for (const std::string& option : options()) text += ' ' + option;
  for (const auto& folder : toolkit_.include_folders) {
    for (const char* header : {"cuda/std/__cccl/version.h", "cooperative_groups.h"}) {
      text += read_file(folder / header).value_or("");
    }
  }
  for (const BundledHeader& header : bundled_headers()) text.append(header.name).append(header.text);
  return text + kIntegers;
}

NvrtcResult Nvrtc::compile(const std::string& source, const std::vector<std::filesystem::path>& folders) const {
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const auto headers : {bundled_headers(), std::span<const BundledHeader>(kStandIns)}) {
    for (const BundledHeader& header : headers) {
      names.push_back(header.name);
      texts.push_back(header.text);
    }
  }
  std::vector<std::string> flags = options();
  for (const auto& group : {folders, toolkit_.include_folders}) {
    for (const auto& folder : group) flags.push_back("--include-path=" + folder.string());
  }
  std::vector<const char*> flag_texts(flags.size());
  std::ranges::transform(flags, flag_texts.begin(), &std::string::c_str);

  nvrtcProgram program = nullptr;
  nvrtcResult status = NVRTC(nvrtcCreateProgram)(&program, source.c_str(), "everkernel.cu",
                                                 static_cast<int>(names.size()), texts.data(), names.data());
  if (status != NVRTC_SUCCESS) return {"", NVRTC(nvrtcGetErrorString)(status)};
  const std::unique_ptr<nvrtcProgram, decltype(&nvrtcDestroyProgram)> owner(&program, NVRTC(nvrtcDestroyProgram));
  status = NVRTC(nvrtcCompileProgram)(program, static_cast<int>(flag_texts.size()), flag_texts.data());

  const auto fetch = [&](auto get_size, auto get) {
    std::size_t size = 0;
    get_size(program, &size);
    std::string text(size, '\0');
    if (size > 0) get(program, text.data());
    return text;
  };
  NvrtcResult result{"", fetch(NVRTC(nvrtcGetProgramLogSize), NVRTC(nvrtcGetProgramLog))};
  std::erase(result.log, '\0');
  if (status == NVRTC_SUCCESS) result.cubin = fetch(NVRTC(nvrtcGetCUBINSize), NVRTC(nvrtcGetCUBIN));
  if (status != NVRTC_SUCCESS && result.log.empty()) result.log = NVRTC(nvrtcGetErrorString)(status);
  return result;
}

}  // namespace everkernel::detail
