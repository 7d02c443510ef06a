// Turns a set of task types into the resident kernel's machine code.
#pragma once

#include <functional>

#include "jit/cache.hpp"
#include "jit/compiler_log.hpp"
#include "jit/kernel_source.hpp"
#include "jit/search.hpp"

namespace everkernel::detail {

struct Kernel {
  std::string cubin;
  std::string log;
  Resources resources;
  int dynamic_shared_bytes;
  bool from_cache;
  Version compiler;
  Occupancy occupancy{};
};

struct CompilerOptions {
  /// Stores kernels for machines that have another compiler, or none.
  bool ahead_of_time = false;
  std::function<void(const std::string&)> on_compile{};
  KernelCache cache{};
};

/// It loads NVRTC only when the cache lacks a kernel.
class Compiler {
 public:
  /// Throws CompileError only if EVERKERNEL_CCCL_DIR is wrong.
  explicit Compiler(const Search& search, CompilerOptions options = {});

  /// Throws CompileError if an explicit setting is wrong, or no kernel at all can be had.
  void require_usable() const;

  /// Throws CompileError. `branches` is for Target.
  [[nodiscard]] Kernel build(std::span<const Variant> variants, bool branches = false);

  /// With what loading the candidates has shown so far.
  [[nodiscard]] const Findings& findings() const { return findings_; }
  /// The time that the search and all builds took.
  [[nodiscard]] double seconds() const { return seconds_; }

 private:
  struct Obtained {
    NvrtcResult result;
    bool from_cache;
  };

  [[nodiscard]] Obtained obtain(std::span<const Variant> variants, const Target& target);
  [[nodiscard]] NvrtcJob whole_job(std::span<const Variant> variants, const Target& target, int blocks = 1) const;
  [[nodiscard]] NvrtcResult compile(const Nvrtc& nvrtc, const Toolkit& toolkit, IncludeScanner& scanner,
                                    const NvrtcJob& job, std::span<const Variant> variants) const;
  void keep(const NvrtcJob& job, std::span<const Variant> variants, const NvrtcResult& result) const;

  CompilerOptions options_;
  Findings findings_{};
  std::filesystem::path keep_folder_;  // Empty unless EVERKERNEL_KEEP_DIR is set.
  double seconds_ = 0;
};

}  // namespace everkernel::detail
