// The runs of NVRTC that make a kernel which the cache lacks.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "jit/cache.hpp"
#include "jit/kernel_source.hpp"

namespace everkernel::detail {

/// A job that finds the files of these variants.
NvrtcJob job_for(std::string source, std::span<const Variant> variants, const Target& target, bool line_information);

/// A comment with all that a Build depends on, and that the `kernel_source` does not show.
std::string build_inputs(std::span<const Variant> variants, const Target& target);

class Build {
 public:
  /// Is told of a source that was rejected, and may throw.
  using OnRejection = std::function<void(const NvrtcJob&, const NvrtcResult&)>;

  /// `cache` keeps the steps on the way. `whole` is the job of the `kernel_source`.
  Build(const Nvrtc& nvrtc, const Toolkit& toolkit, IncludeScanner& scanner, const KernelCache& cache,
        std::span<const Variant> variants, const NvrtcJob& whole, OnRejection on_rejection);

  /// Throws CompileError.
  [[nodiscard]] NvrtcResult run();

 private:
  struct Step {
    NvrtcJob job;
    std::vector<Variant> variants;  // Those in its source.
    bool may_fail = false;          // Its result then has no PTX.
  };

  [[nodiscard]] Step alone(std::size_t number, int blocks, bool check_indices) const;
  [[nodiscard]] Step core(int blocks) const;
  [[nodiscard]] Occupancy plan();
  /// Nothing if the types do not fit so many blocks. It fills in the `shared_bytes`.
  [[nodiscard]] std::optional<NvrtcResult> link(Occupancy occupancy);

  /// Replaces the result of each of these `alone` steps that can run in passes.
  void take_passes(std::span<const Step> steps, std::span<NvrtcResult> results);

  /// The PTX and the log of each. Those that the cache lacks are compiled side by side.
  [[nodiscard]] std::vector<NvrtcResult> take(std::span<const Step> steps);
  void require_compiled(const NvrtcJob& job, const NvrtcResult& result, std::span<const Variant> variants) const;
  void require_right_use(const NvrtcResult& result, std::span<const Variant> variants) const;

  const Nvrtc& nvrtc_;
  const Toolkit& toolkit_;
  IncludeScanner& scanner_;
  const KernelCache& cache_;
  std::span<const Variant> variants_;
  const NvrtcJob& whole_;
  const Target& target_ = whole_.target;
  OnRejection on_rejection_;
  std::map<std::string, NvrtcResult> taken_;  // By the digest of the job, since the cache may keep nothing.
};

}  // namespace everkernel::detail
