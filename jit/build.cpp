#include "jit/build.hpp"

#include <utility>

#include "jit/compiler_log.hpp"
#include "jit/misuse.hpp"
#include "jit/occupancy.hpp"

namespace everkernel::detail {

NvrtcJob job_for(std::string source, std::span<const Variant> variants, const Target& target, bool line_information) {
  NvrtcJob job{.source = std::move(source), .target = target, .line_information = line_information};
  for (const Variant& variant : variants) {
    job.folders.insert(job.folders.end(), variant.source->include_folders.begin(),
                       variant.source->include_folders.end());
  }
  return job;
}

Build::Build(const Nvrtc& nvrtc, const Toolkit& toolkit, const KernelCache& cache, std::span<const Variant> variants,
             const NvrtcJob& whole, OnRejection on_rejection)
    : nvrtc_(nvrtc),
      toolkit_(toolkit),
      cache_(cache),
      variants_(variants),
      target_(whole.target),
      line_information_(whole.line_information),
      on_rejection_(std::move(on_rejection)) {}

NvrtcResult Build::run() const {
  Occupancy plan = plan_occupancy(variants_, target_, [&](std::size_t number) {
    const auto one = variants_.subspan(number, 1);
    return step(job(source_alone(one.front(), target_), one), one);
  });
  // Only the whole kernel shows whether the types fit into their part of the registers.
  for (;; --plan.blocks) {
    NvrtcResult result = compile(job(kernel_source(variants_, target_, plan.blocks), variants_), variants_);
    const Resources used = resources_in(result.log);
    // With more `__shared__` variables than have been allowed for, the Compiler starts again anyway.
    if (plan.blocks == 1 || used.static_shared_bytes > target_.static_shared_bytes) return result;
    const std::optional<int> bytes = fitting_shared_bytes(result.ptx, target_, plan.blocks);
    if (bytes && used.spill_bytes <= kHarmlessSpillBytes) {
      plan.shared_bytes = *bytes;
      result.occupancy = std::move(plan);
      return result;
    }
  }
}

NvrtcJob Build::job(std::string source, std::span<const Variant> variants) const {
  return job_for(std::move(source), variants, target_, line_information_);
}

NvrtcResult Build::compile(const NvrtcJob& job, std::span<const Variant> variants) const {
  NvrtcResult result = nvrtc_.compile(job);
  if (result.ptx.empty()) {
    on_rejection_(job, result);
    throw CompileError(explain_failure(result.log, variants));
  }
  refuse_misuse(variants, result.ptx, [&](std::span<const Variant> some) {
    if (some.size() == variants.size()) return result.ptx;
    NvrtcJob apart = this->job(kernel_source(some, target_), some);
    apart.only_ptx = true;
    return nvrtc_.compile(apart).ptx;
  });
  return result;
}

NvrtcResult Build::step(const NvrtcJob& job, std::span<const Variant> variants) const {
  // Such an entry has the PTX in the place of the cubin.
  const CacheKey key{target_.architecture, false, "step" + digest_of(job) + digest_of(job, toolkit_)};
  std::optional<NvrtcResult> entry = cache_.find(key);
  if (!entry) {
    entry = compile(job, variants);
    entry->cubin = std::exchange(entry->ptx, "");
    cache_.store(key, *entry);
  }
  entry->ptx = std::exchange(entry->cubin, "");
  return std::move(*entry);
}

}  // namespace everkernel::detail
