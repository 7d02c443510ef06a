#include "jit/nvrtc.hpp"

#include <fmt/core.h>
#include <nvrtc.h>

#include <algorithm>
#include <fstream>
#include <memory>

#include "jit/bundled_headers.hpp"
#include "jit/digest.hpp"
#include "jit/kernel_source.hpp"
#include "jit/shims.hpp"

#define NVRTC(function) library_.find<decltype(&(function))>(#function)

namespace everkernel::detail {
namespace {

namespace fs = std::filesystem;

/// Without a version, those that every version gets.
std::vector<std::string> options_of(const NvrtcJob& job, Version version = {}) {
  const Target& target = job.target;
  const bool own_features = target.architecture >= 90 && target.acts_as == 0;
  std::vector<std::string> options{
      fmt::format("--gpu-architecture={}_{}{}", job.only_ptx ? "compute" : "sm", target.architecture,
                  own_features ? "a" : ""),
      "--std=c++20",
      // Up to 13.1 a generic lambda is a host function without it, and CUB's warp algorithms use some.
      "-default-device", "--ptxas-options=-v", fmt::format("--pre-include={}", kPreambleName)};
  options.insert(options.end(), job.more_options.begin(), job.more_options.end());
  if (job.line_information) options.emplace_back("-lineinfo");
  // NVRTC's own cache drops the report on registers and spills.
  if (version >= Version{12, 9}) options.emplace_back("--no-cache");
  // Tasks that are compiled apart are optimised side by side. The number is fixed, since the code may depend on it.
  // 12.4 takes the option, but its back end then refuses it. ptxas gains nothing, and its threads would print
  // their warnings past the log.
  if (version >= Version{12, 8}) {
    options.emplace_back("--split-compile=8");
    options.emplace_back("--ptxas-options=--split-compile=1");
  }
  return options;
}

/// CCCL comes before the toolkit's folders, which may hold an older one.
std::vector<fs::path> include_path(const NvrtcJob& job, const Toolkit& toolkit) {
  std::vector<fs::path> folders = job.folders;
  folders.push_back(toolkit.cccl.folder);
  folders.insert(folders.end(), toolkit.include_folders.begin(), toolkit.include_folders.end());
  return folders;
}

/// A library's size, and its first page, where the linker puts the hash of the whole.
std::string identity_of(const fs::path& library) {
  std::string start(4096, '\0');
  std::ifstream(library, std::ios::binary).read(start.data(), std::ssize(start));
  std::error_code error;
  return std::to_string(fs::file_size(library, error)) + start;
}

}  // namespace

std::string digest_of(const NvrtcJob& job) {
  std::string inputs = digest(job.source) + IncludeScanner().digest_of_includes(job.source, job.folders);
  inputs += std::to_string(job.target.acts_as);
  for (const std::string& option : options_of(job)) inputs += ' ' + option;
  for (const BundledHeader& header : bundled_headers()) inputs += header.name + digest(header.text);
  return digest(inputs);
}

std::string digest_of(const NvrtcJob& job, const Toolkit& toolkit, IncludeScanner& scanner) {
  const std::string first = preamble(toolkit.cccl, job.target);
  std::string inputs = toolkit.version.text() + identity_of(toolkit.nvrtc) + identity_of(toolkit.builtins);
  for (const std::string& option : options_of(job, toolkit.version)) inputs += ' ' + option;
  return digest(inputs + first + scanner.digest_of_includes(first + job.source, include_path(job, toolkit)));
}

std::optional<Nvrtc> Nvrtc::load(const Toolkit& toolkit, std::string& why) {
  std::string error;
  // A wheel's NVRTC cannot find its builtins by itself.
  const bool has_builtins = toolkit.builtins.empty() || SharedLibrary::open(toolkit.builtins, error);
  const auto library = has_builtins ? SharedLibrary::open(toolkit.nvrtc, error) : std::nullopt;
  const auto get_version = library ? library->find<decltype(&nvrtcVersion)>("nvrtcVersion") : nullptr;
  if (get_version == nullptr) {
    why = fmt::format("It cannot be loaded ({}). Install it again.", library ? "it is no NVRTC" : error);
    return std::nullopt;
  }
  Nvrtc nvrtc(toolkit, *library);
  get_version(&nvrtc.toolkit_.version.major, &nvrtc.toolkit_.version.minor);
  if (toolkit.version != Version{} && toolkit.version != nvrtc.version()) {
    why = fmt::format("It is NVRTC {}, but lies among the files of {}. Install it again.", nvrtc.version().text(),
                      toolkit.version.text());
    return std::nullopt;
  }
  return nvrtc;
}

bool Nvrtc::knows(int architecture) const {
  int count = 0;
  NVRTC(nvrtcGetNumSupportedArchs)(&count);
  std::vector<int> supported(count);
  NVRTC(nvrtcGetSupportedArchs)(supported.data());
  return std::ranges::count(supported, architecture) > 0;
}

NvrtcResult Nvrtc::compile(const NvrtcJob& job) const {
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const BundledHeader& header : bundled_headers()) {
    names.push_back(header.name);
    texts.push_back(header.text);
  }
  auto shims = refused_headers(toolkit_.cccl);
  shims[kPreambleName] = preamble(toolkit_.cccl, job.target);
  for (const auto& [name, text] : shims) {
    names.push_back(name.c_str());
    texts.push_back(text.c_str());
  }

  std::vector<std::string> options = options_of(job, version());
  for (const fs::path& folder : include_path(job, toolkit_)) options.push_back("--include-path=" + folder.string());
  std::vector<const char*> option_texts(options.size());
  std::ranges::transform(options, option_texts.begin(), &std::string::c_str);

  nvrtcProgram program = nullptr;
  nvrtcResult status = NVRTC(nvrtcCreateProgram)(&program, job.source.c_str(), kSourceName,
                                                 static_cast<int>(names.size()), texts.data(), names.data());
  if (status != NVRTC_SUCCESS) return {"", NVRTC(nvrtcGetErrorString)(status), version()};
  const std::unique_ptr<nvrtcProgram, decltype(&nvrtcDestroyProgram)> owner(&program, NVRTC(nvrtcDestroyProgram));
  status = NVRTC(nvrtcCompileProgram)(program, static_cast<int>(option_texts.size()), option_texts.data());

  const auto fetch = [&](auto get_size, auto get) {
    std::size_t size = 0;
    get_size(program, &size);
    std::string text(size, '\0');
    if (size > 0) get(program, text.data());
    return text;
  };
  NvrtcResult result{"", fetch(NVRTC(nvrtcGetProgramLogSize), NVRTC(nvrtcGetProgramLog)), version()};
  std::erase(result.log, '\0');
  // ptxas is given that option twice, by NVRTC and by `options_of`, and warns of it.
  if (const std::size_t at = result.log.find("incompatible redefinition for option 'split-compile'");
      at != std::string::npos) {
    const std::size_t line = result.log.rfind('\n', at) + 1;
    result.log.erase(line, result.log.find('\n', at) + 1 - line);
  }
  if (status == NVRTC_SUCCESS) {
    result.cubin = fetch(NVRTC(nvrtcGetCUBINSize), NVRTC(nvrtcGetCUBIN));
    result.ptx = fetch(NVRTC(nvrtcGetPTXSize), NVRTC(nvrtcGetPTX));
  }
  if (status != NVRTC_SUCCESS && result.log.empty()) result.log = NVRTC(nvrtcGetErrorString)(status);
  return result;
}

}  // namespace everkernel::detail
