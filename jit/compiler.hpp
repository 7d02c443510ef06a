// Turns a set of task types into the resident kernel's machine code.
#pragma once

#include "jit/cache.hpp"
#include "jit/compiler_log.hpp"
#include "jit/kernel_source.hpp"
#include "jit/nvrtc.hpp"

namespace everkernel::detail {

struct Kernel {
  std::string cubin;
  std::string log;
  Resources resources;
  int dynamic_shared_bytes;
  bool from_cache;
};

class Compiler {
 public:
  Compiler(Nvrtc nvrtc, const Target& target) : nvrtc_(std::move(nvrtc)), target_(target) {}

  /// Throws CompileError.
  [[nodiscard]] Kernel build(std::span<const Variant> variants) const;

 private:
  [[nodiscard]] Kernel build_for(std::span<const Variant> variants, const Target& target) const;

  Nvrtc nvrtc_;
  Target target_;
  KernelCache cache_;
};

}  // namespace everkernel::detail
