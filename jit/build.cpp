#include "jit/build.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <iterator>
#include <utility>

#include "device/own_types.hpp"
#include "jit/compiler_log.hpp"
#include "jit/misuse.hpp"
#include "jit/occupancy.hpp"
#include "jit/ptx_linker.hpp"

namespace everkernel::detail {
namespace {

bool has_options(const Variant& variant) { return !variant.type->definition.compiler_options.empty(); }

/// Whether the block and grid types are compiled one by one. The library's own kernels are tuned as one source.
bool is_linked(std::span<const Variant> variants) {
  if (variants.empty()) return false;
  if (std::ranges::any_of(variants, is_streaming)) return std::ranges::any_of(variants, has_options);
  return !std::ranges::all_of(variants, [](const Variant& variant) { return is_built_in(*variant.type); });
}

/// Calls `work` for each number below `count`.
void work_side_by_side(std::size_t count, const std::function<void(std::size_t)>& work) {
  // A run of NVRTC takes some hundred MiB.
  constexpr int kMostThreads = 8;
  std::atomic<std::size_t> next = 0;
  const auto serve = [&] {
    for (std::size_t number = next++; number < count; number = next++) work(number);
  };
  std::vector<std::future<void>> others;
  while (others.size() + 1 < std::min<std::size_t>(count, std::min(usable_cores(), kMostThreads))) {
    others.push_back(std::async(std::launch::async | std::launch::deferred, serve));
  }
  serve();
  for (std::future<void>& other : others) other.get();
}

/// What the compiler said of the source, which comes before ptxas's report.
std::string remarks_in(const std::string& log) { return log.substr(0, ('\n' + log).find("\nptxas ")); }

}  // namespace

NvrtcJob job_for(std::string source, std::span<const Variant> variants, const Target& target, bool line_information) {
  NvrtcJob job{.source = std::move(source), .target = target, .line_information = line_information};
  for (const Variant& variant : variants) {
    job.folders.insert(job.folders.end(), variant.source->include_folders.begin(),
                       variant.source->include_folders.end());
  }
  return job;
}

std::string build_inputs(std::span<const Variant> variants, const Target& target) {
  std::string text = occupancy_inputs(variants, target);
  for (std::size_t number = 0; number < variants.size(); ++number) {
    if (!has_options(variants[number])) continue;
    text += fmt::format("// Options of type {}: {}\n", number,
                        fmt::join(variants[number].type->definition.compiler_options, " "));
  }
  return text;
}

Build::Build(const Nvrtc& nvrtc, const Toolkit& toolkit, IncludeScanner& scanner, const KernelCache& cache,
             std::span<const Variant> variants, const NvrtcJob& whole, OnRejection on_rejection)
    : nvrtc_(nvrtc),
      toolkit_(toolkit),
      scanner_(scanner),
      cache_(cache),
      variants_(variants),
      whole_(whole),
      on_rejection_(std::move(on_rejection)) {}

NvrtcResult Build::run() {
  if (!is_linked(variants_)) {
    NvrtcResult result = nvrtc_.compile(whole_);
    require_compiled(whole_, result, variants_);
    require_right_use(result, variants_);
    return result;
  }
  for (Occupancy occupancy = plan(); occupancy.blocks > 1; --occupancy.blocks) {
    if (std::optional<NvrtcResult> result = link(occupancy)) return std::move(*result);
  }
  return link({}).value();
}

Build::Step Build::alone(std::size_t number, int blocks, bool check_indices) const {
  const Variant& variant = variants_[number];
  const auto& definition = variant.type->definition;
  Target target = target_;
  target.check_indices = check_indices;
  // Only a type that sets `blocks_per_sm` is told their number. The others need no new compile when that changes.
  std::string source = source_alone(variant, number, target, definition.blocks_per_sm > 0 ? blocks : 1);
  NvrtcJob job = job_for(std::move(source), {&variant, 1}, target, whole_.line_information);
  job.only_ptx = !is_judged_by_its_code(variant) || check_indices;
  job.more_options = definition.compiler_options;
  return {std::move(job), {variant}};
}

Build::Step Build::core(int blocks) const {
  Step step;
  std::ranges::copy_if(variants_, std::back_inserter(step.variants), is_streaming);
  step.job = job_for(core_source(variants_, target_, blocks), step.variants, target_, whole_.line_information);
  step.job.only_ptx = true;
  return step;
}

Occupancy Build::plan() {
  return plan_occupancy(variants_, target_, [&](std::span<const std::size_t> numbers) {
    std::vector<Step> steps;
    for (const std::size_t number : numbers) steps.push_back(alone(number, 1, false));
    return take(steps);
  });
}

std::optional<NvrtcResult> Build::link(Occupancy occupancy) {
  std::vector<Step> steps;
  std::vector<PtxPart> parts;
  for (std::size_t number = 0; number < variants_.size(); ++number) {
    if (is_streaming(variants_[number])) continue;
    steps.push_back(alone(number, occupancy.blocks, target_.check_indices));
    parts.push_back(
        {.function = linked_name(number), .grid_divisor = has_smaller_grid(variants_[number]) ? occupancy.blocks : 1});
  }
  steps.push_back(core(occupancy.blocks));
  std::vector<NvrtcResult> results = take(steps);
  if (!target_.check_indices) take_passes(std::span(steps).first(parts.size()), results);

  for (std::size_t i = 0; i < parts.size(); ++i) {
    parts[i].ptx = results[i].ptx;
    if (occupancy.blocks == 1) continue;
    const std::optional<int> bytes = fitting_shared_bytes(results[i].ptx, target_, occupancy.blocks);
    if (!bytes) return std::nullopt;
    occupancy.shared_bytes = std::max(occupancy.shared_bytes, *bytes);
  }

  const NvrtcJob job = job_for(linked_source(parts, results.back().ptx), {}, target_, whole_.line_information);
  NvrtcResult kernel = nvrtc_.compile(job);
  require_compiled(job, kernel, variants_);
  // Only the whole kernel shows whether the types fit into their part of the registers. But with more `__shared__`
  // variables than have been allowed for, the Compiler starts again anyway.
  const Resources used = resources_in(kernel.log);
  if (occupancy.blocks > 1 && used.spill_bytes > kHarmlessSpillBytes &&
      used.static_shared_bytes <= target_.static_shared_bytes) {
    return std::nullopt;
  }
  std::string remarks;
  for (const NvrtcResult& result : results) remarks += remarks_in(result.log);
  kernel.log.insert(0, remarks);
  kernel.occupancy = std::move(occupancy);
  return kernel;
}

void Build::take_passes(std::span<const Step> steps, std::span<NvrtcResult> results) {
  std::vector<Step> in_passes;
  std::vector<NvrtcResult*> places;
  for (std::size_t i = 0; i < steps.size(); ++i) {
    const std::string macro = passes_macro(steps[i].variants.front(), results[i]);
    if (macro.empty()) continue;
    Step& step = in_passes.emplace_back(steps[i]);
    step.job.source.insert(0, macro);
    step.job.only_ptx = true;
    // Its Tile has a further member, which the type may not expect.
    step.may_fail = true;
    places.push_back(&results[i]);
  }
  auto place = places.begin();
  for (NvrtcResult& result : take(in_passes)) {
    if (!refuses_passes(result.ptx)) **place = std::move(result);
    ++place;
  }
}

std::vector<NvrtcResult> Build::take(std::span<const Step> steps) {
  struct Lacking {
    const Step* step;
    CacheKey key;
    NvrtcResult* result;
  };
  std::vector<Lacking> lacking;
  std::vector<const NvrtcResult*> places;
  for (const Step& step : steps) {
    const auto [place, is_new] = taken_.try_emplace(digest_of(step.job));
    auto& [digest, result] = *place;
    places.push_back(&result);
    if (!is_new) continue;
    // Such an entry has the PTX in the place of the cubin.
    CacheKey key{target_.architecture, false, "step" + digest + digest_of(step.job, toolkit_, scanner_)};
    if (std::optional<NvrtcResult> entry = cache_.find(key)) {
      result = {.log = std::move(entry->log), .ptx = std::move(entry->cubin)};
    } else {
      lacking.push_back({&step, std::move(key), &result});
    }
  }

  work_side_by_side(lacking.size(), [&](std::size_t i) { *lacking[i].result = nvrtc_.compile(lacking[i].step->job); });
  // A mistake in one type must not cost the others their entries.
  std::stable_partition(lacking.begin(), lacking.end(), [](const Lacking& each) { return !each.result->ptx.empty(); });
  for (const auto& [step, key, result] : lacking) {
    if (step->may_fail && result->ptx.empty()) continue;
    require_compiled(step->job, *result, step->variants);
    require_right_use(*result, step->variants);
    cache_.store(key, {result->ptx, result->log, result->compiler});
  }

  std::vector<NvrtcResult> results;
  results.reserve(places.size());
  for (const NvrtcResult* place : places) results.push_back(*place);
  return results;
}

void Build::require_compiled(const NvrtcJob& job, const NvrtcResult& result, std::span<const Variant> variants) const {
  if (!result.ptx.empty()) return;
  on_rejection_(job, result);
  throw CompileError(explain_failure(result.log, variants));
}

void Build::require_right_use(const NvrtcResult& result, std::span<const Variant> variants) const {
  refuse_misuse(variants, result.ptx, [&](std::span<const Variant> some) {
    if (some.size() == variants.size()) return result.ptx;
    NvrtcJob apart = job_for(kernel_source(some, target_), some, target_, false);
    apart.only_ptx = true;
    return nvrtc_.compile(apart).ptx;
  });
}

}  // namespace everkernel::detail
