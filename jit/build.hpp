// The runs of NVRTC that make a kernel which the cache lacks.
#pragma once

#include <functional>
#include <span>

#include "jit/cache.hpp"
#include "jit/kernel_source.hpp"

namespace everkernel::detail {

/// A job that finds the files of these variants.
NvrtcJob job_for(std::string source, std::span<const Variant> variants, const Target& target, bool line_information);

class Build {
 public:
  /// Is told of a source that was rejected, and may throw.
  using OnRejection = std::function<void(const NvrtcJob&, const NvrtcResult&)>;

  /// `cache` keeps the steps on the way. `whole` is the job of the kernel with one block on each SM.
  Build(const Nvrtc& nvrtc, const Toolkit& toolkit, const KernelCache& cache, std::span<const Variant> variants,
        const NvrtcJob& whole, OnRejection on_rejection);

  /// Throws CompileError.
  [[nodiscard]] NvrtcResult run() const;

 private:
  [[nodiscard]] NvrtcJob job(std::string source, std::span<const Variant> variants) const;
  /// `variants` are those in the job's source.
  [[nodiscard]] NvrtcResult compile(const NvrtcJob& job, std::span<const Variant> variants) const;
  /// The same through the cache, for the PTX and the log only.
  [[nodiscard]] NvrtcResult step(const NvrtcJob& job, std::span<const Variant> variants) const;

  const Nvrtc& nvrtc_;
  const Toolkit& toolkit_;
  const KernelCache& cache_;
  std::span<const Variant> variants_;
  Target target_;
  bool line_information_;
  OnRejection on_rejection_;
};

}  // namespace everkernel::detail
