#include "jit/compiler.hpp"

#include <fmt/core.h>

#include <chrono>
#include <map>

#include "device/protocol/layout.hpp"
#include "jit/build.hpp"
#include "jit/bundled_headers.hpp"
#include "jit/digest.hpp"

namespace everkernel::detail {
namespace {

/// Adds its lifetime to a total.
class Stopwatch {
 public:
  explicit Stopwatch(double& seconds) : seconds_(seconds) {}
  Stopwatch(const Stopwatch&) = delete;
  Stopwatch& operator=(const Stopwatch&) = delete;
  ~Stopwatch() { seconds_ += std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count(); }

 private:
  double& seconds_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace

Compiler::Compiler(const Search& search, CompilerOptions options)
    : options_(std::move(options)), keep_folder_(environment("EVERKERNEL_KEEP_DIR").value_or("")) {
  const Stopwatch stopwatch(seconds_);
  findings_ = find_compilers(search);
}

void Compiler::require_usable() const {
  if (findings_.best() != nullptr) return;
  const bool wrong_setting = !findings_.setting.empty() && !findings_.forbidden;
  if (wrong_setting || options_.cache.count_ahead(findings_.target.architecture) == 0) {
    throw CompileError(findings_.complaint());
  }
}

Kernel Compiler::build(std::span<const Variant> variants, bool branches) {
  const Stopwatch stopwatch(seconds_);
  const int shared_bytes = findings_.target.shared_bytes;
  Target target = findings_.target;
  target.branches = branches;
  for (;;) {
    auto [result, from_cache] = obtain(variants, target);
    const Resources resources = resources_in(result.log);
    // What tasks declare `__shared__` comes out of the same memory, and only a compile tells how much that is.
    const int taken = static_cast<int>(round_up(resources.static_shared_bytes, kCacheLine));
    if (target.shared_bytes + taken <= shared_bytes) {
      const int dynamic = result.occupancy.blocks > 1 ? result.occupancy.shared_bytes : target.shared_bytes;
      return {std::move(result.cubin), std::move(result.log),      resources, dynamic, from_cache,
              result.compiler,         std::move(result.occupancy)};
    }
    target.shared_bytes = shared_bytes - taken;
    target.static_shared_bytes = taken;
  }
}

NvrtcJob Compiler::whole_job(std::span<const Variant> variants, const Target& target, int blocks) const {
  return job_for(kernel_source(variants, target, blocks) + build_inputs(variants, target), variants, target,
                 !keep_folder_.empty());
}

Compiler::Obtained Compiler::obtain(std::span<const Variant> variants, const Target& target) {
  const KernelCache& cache = options_.cache;
  const NvrtcJob job = whole_job(variants, target);
  // A kernel that was compiled ahead of time serves every card of its architecture, whatever its bandwidth.
  Target any_card = target;
  any_card.bytes_in_flight = 0;
  // Its key has no toolkit, which the machine that runs it may lack. Any NVRTC's cubin will do if the driver loads it.
  const CacheKey ahead_key{target.architecture, true, digest_of(whole_job(variants, any_card))};
  // Compiling ahead again replaces the entry, since that is how a user changes its compiler.
  const bool replaces = options_.ahead_of_time && findings_.best() != nullptr;
  std::optional<NvrtcResult> ahead = replaces ? std::nullopt : cache.find(ahead_key);
  const bool too_new = ahead && target.driver_major != 0 && ahead->compiler.major > target.driver_major;
  const auto finish = [&](NvrtcResult result, bool from_cache) -> Obtained {
    if (!keep_folder_.empty()) keep(whole_job(variants, target, result.occupancy.blocks), variants, result);
    if (replaces && !cache.store(ahead_key, result)) {
      throw CompileError(fmt::format(
          "Cannot write the kernel to the cache \"{}\". Point EVERKERNEL_CACHE_DIR at a folder that can be written.",
          cache.folder().string()));
    }
    return {std::move(result), from_cache};
  };
  if (ahead && !too_new) return finish(std::move(*ahead), true);

  for (auto& [origin, toolkit, objection] : findings_.candidates) {
    if (!objection.empty()) continue;
    IncludeScanner scanner;
    const CacheKey key{target.architecture, false, digest_of(job) + digest_of(job, toolkit, scanner)};
    if (auto cached = cache.find(key)) return finish(std::move(*cached), true);
    const std::optional<Nvrtc> nvrtc = Nvrtc::load(toolkit, objection);
    if (!nvrtc) continue;
    NvrtcResult result = compile(*nvrtc, toolkit, scanner, job, variants);
    if (!options_.ahead_of_time) cache.store(key, result);
    return finish(std::move(result), false);
  }

  std::string lack;
  if (too_new) {
    lack =
        fmt::format("This kernel was compiled ahead of time by NVRTC {}, which is too new for this CUDA {} driver.\n",
                    ahead->compiler.text(), target.driver_major);
  } else if (cache.count_ahead(target.architecture) > 0) {
    lack = fmt::format(
        "This kernel is not among those that were compiled ahead of time into {}. They must be for the "
        "same version of everkernel, models, options and task types, in the same order.\n",
        cache.folder().string());
  }
  throw CompileError(lack + findings_.complaint());
}

NvrtcResult Compiler::compile(const Nvrtc& nvrtc, const Toolkit& toolkit, IncludeScanner& scanner, const NvrtcJob& job,
                              std::span<const Variant> variants) const {
  if (options_.on_compile) {
    const KernelCache& cache = options_.cache;
    options_.on_compile(fmt::format(
        "Compiling the kernel for sm_{} with NVRTC {}, which takes some seconds. {}", job.target.architecture,
        nvrtc.version().text(),
        cache.is_writable() ? fmt::format("It is kept in {}.", cache.folder().string())
                            : "It cannot be kept: point EVERKERNEL_CACHE_DIR at a folder that can be written."));
  }
  const auto keep_rejected = [&](const NvrtcJob& rejected, const NvrtcResult& result) {
    keep(rejected, variants, result);
  };
  // A cache that is filled ahead of time is to be copied, so it gets nothing but kernels.
  const KernelCache steps = options_.ahead_of_time ? KernelCache(std::filesystem::path()) : options_.cache;
  return Build(nvrtc, toolkit, scanner, steps, variants, job, keep_rejected).run();
}

void Compiler::keep(const NvrtcJob& job, std::span<const Variant> variants, const NvrtcResult& result) const {
  if (keep_folder_.empty()) return;
  // Each source has the name by which the line information knows it.
  std::map<std::string, std::string_view> files{{kSourceName, job.source}, {"everkernel.log", result.log}};
  if (!result.cubin.empty()) files["everkernel.cubin"] = result.cubin;
  for (const BundledHeader& header : bundled_headers()) files[header.name] = header.text;
  for (const Variant& variant : variants) {
    if (variant.type->definition.file.empty()) files[variant.source->files.front()] = variant.type->definition.source;
  }
  const auto folder = keep_folder_ / fmt::format("sm_{}-{}", job.target.architecture, digest_of(job).substr(0, 8));
  for (const auto& [name, contents] : files) {
    if (!publish_file(folder / name, contents)) {
      throw CompileError(
          fmt::format("Cannot write {}. Point EVERKERNEL_KEEP_DIR at a folder that can be written, or unset it.",
                      (folder / name).string()));
    }
  }
}

}  // namespace everkernel::detail
