// Real and pretended CUDA installations for tests.
#pragma once

#include <everkernel/error.hpp>

#include <fmt/core.h>

#include "jit/nvrtc.hpp"
#include "jit/search.hpp"
#include "tests/jit/folder.hpp"

namespace everkernel::test {

/// The one that a search of `home`, or of the usual places, takes. Throws CompileError.
inline detail::Toolkit best_toolkit(const std::filesystem::path& home = {}, int architecture = 90) {
  const auto findings = detail::find_compilers({.target = detail::usual_target(architecture), .nvrtc_home = home});
  if (findings.best() == nullptr) throw CompileError(findings.complaint());
  return findings.best()->toolkit;
}

inline detail::Nvrtc loaded(const detail::Toolkit& toolkit) {
  std::string why;
  auto nvrtc = detail::Nvrtc::load(toolkit, why);
  if (!nvrtc) throw CompileError(why);
  return std::move(*nvrtc);
}

inline detail::Nvrtc usual_nvrtc() { return loaded(best_toolkit()); }

/// Writes files with the names of an NVRTC, which cannot be loaded.
inline void pretend_nvrtc(const Folder& root, const std::string& folder, detail::Version version) {
  root.write(fmt::format("{}/libnvrtc.so.{}", folder, version.major), "no library");
  root.write(fmt::format("{}/libnvrtc-builtins.so.{}", folder, version.text()), "no library");
}

inline void pretend_headers(const Folder& root, const std::string& folder, detail::Version version) {
  root.write(folder + "/cooperative_groups.h", "");
  root.write(folder + "/cuda_runtime_api.h",
             fmt::format("#define CUDART_VERSION  {}0{}0\n", version.major, version.minor));
}

inline void pretend_cccl(const Folder& root, const std::string& folder, detail::Version version) {
  root.write(folder + "/cuda/std/__cccl/version.h",
             fmt::format("#define CCCL_VERSION {}00{}000\n", version.major, version.minor));
}

inline void pretend_toolkit(const Folder& root, const std::string& home, detail::Version version) {
  pretend_nvrtc(root, home + "/lib64", version);
  pretend_headers(root, home + "/include", version);
}

}  // namespace everkernel::test
