#include "runtime/executor/kernel_builder.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "runtime/executor/argument_checks.hpp"
#include "runtime/graph/placement.hpp"
#include "runtime/graph/private.hpp"

namespace everkernel::detail {
namespace {

bool can_run(const TypeRecord& type, const DeviceInfo& device) {
  return device.kind != Device::cpu || type.definition.cpu != nullptr;
}

void require_cpu_version(const TypeRecord& type, const DeviceInfo& device) {
  if (!can_run(type, device)) {
    throw InvalidArgument(fmt::format(
        "Task type \"{}\" has no CPU version, and this Runtime runs on the CPU. Give its definition a `cpu` function, "
        "or use a GPU. With RuntimeOptions::check_architecture it can be compiled here, though not run.",
        type.definition.name));
  }
}

/// The names of the types that are new or have new code, each after a space.
std::string newcomers(const VariantTable& before, const VariantTable& after) {
  std::set<std::string> names;
  for (std::size_t i = 0; i < after.all().size(); ++i) {
    const auto& type = after.all()[i].type;
    if (i >= before.all().size() || before.all()[i].type != type) names.insert(type->definition.name);
  }
  std::string text;
  for (const std::string& name : names) text += ' ' + name;
  return text;
}

}  // namespace

std::string regressions(const KernelReport& before, const KernelReport& after) {
  // One of several blocks has only harmless spills, of which nobody has been told.
  const auto harmful_spills = [](const KernelReport& kernel) {
    return kernel.blocks_per_sm > 1 ? 0 : kernel.spill_bytes;
  };
  std::string text;
  if (harmful_spills(after) > harmful_spills(before)) {
    text += fmt::format("The kernel now spills {} bytes of registers per thread. ", after.spill_bytes);
  }
  if (after.serialised_wgmma && !before.serialised_wgmma) {
    text +=
        "The compiler now serialises wgmma in the whole kernel; printf, assert or a function that is not inlined "
        "can cause that. ";
  }
  return text;
}

void KernelBuilder::install(const std::shared_ptr<const TypeRecord>& type, std::shared_ptr<const TypeRecord> code) {
  if (!compiler_) require_cpu_version(*code, executor_.info());
  const std::lock_guard lock(compiler_mutex_);
  VariantTable table = variants_;
  table.set(type, std::move(code));
  rebuild(std::move(table), false);
}

void KernelBuilder::prepare(std::span<const Task> tasks, bool branches) {
  const std::lock_guard lock(compiler_mutex_);
  VariantTable table = variants_;
  for (const Task& task : tasks) {
    const auto& type = Private::type(task);
    if (table.find(*type)) continue;
    if (!compiler_) require_cpu_version(*type, executor_.info());
    table.set(type, type);
  }
  // Even a Program without tasks needs a kernel.
  if (table.all().size() > variants_.all().size() || builds_ == 0 || (branches && !follows_branches_)) {
    rebuild(std::move(table), branches);
  }
}

bool KernelBuilder::lacks(std::span<const Task> tasks, bool branches) {
  const std::lock_guard lock(mutex_);
  if (branches && !follows_branches_) return true;
  return !std::ranges::all_of(tasks,
                              [&](const Task& task) { return variants_.find(*Private::type(task)).has_value(); });
}

std::uint32_t KernelBuilder::count_tiles(std::uint16_t variant, const void* arguments) const {
  const int sms = executor_.info().sms;
  // The JIT has judged only the device code, and a CPU version may use its Tile in another way.
  const bool is_known = executor_.info().kind == Device::gpu || code_of(variant).definition.blocks_per_sm > 0;
  const bool spreads = is_known && std::ranges::binary_search(occupancy_.spreading, variant);
  return detail::count_tiles(code_of(variant), arguments, sms, spreads ? queue_.blocks() : sms);
}

void KernelBuilder::require_aligned(std::uint16_t variant, const void* arguments) const {
  detail::require_aligned(code_of(variant), views_[variant], arguments);
}

void KernelBuilder::require_runnable(std::uint16_t variant) const {
  require_cpu_version(code_of(variant), executor_.info());
}

void KernelBuilder::rebuild(VariantTable table, bool branches) {
  branches = branches || follows_branches_ || needs_dynamic_kernel(table.all());
  std::optional<Kernel> kernel;
  KernelReport report;
  if (compiler_) {
    kernel = compiler_->build(table.all(), branches);
    const Resources& used = kernel->resources;
    report = {used.registers,
              used.stack_bytes,
              used.spill_bytes,
              used.serialised_wgmma,
              kernel->from_cache,
              kernel->log,
              "NVRTC " + kernel->compiler.text(),
              compiler_->seconds()};
  }

  auto views = views_of_variants(table.all(), kernel ? kernel->cubin : std::string_view());
  Occupancy occupancy = kernel ? kernel->occupancy : Occupancy{};
  std::string warning;
  {
    const std::lock_guard lock(mutex_);
    allocator_.park();
    trace_.grow(occupancy.blocks * executor_.info().sms);
    queue_.set_trace(trace_.memory());
    executor_.load(table.all(), kernel ? &*kernel : nullptr);
    report.blocks_per_sm = executor_.blocks_per_sm();
    warning = regressions(report_, report);
    if (!warning.empty()) warning += "New in it:" + newcomers(variants_, table);
    queue_.set_blocks(report.blocks_per_sm * executor_.info().sms);
    occupancy_ = std::move(occupancy);
    std::swap(variants_, table);
    follows_branches_ = branches;
    views_ = std::move(views);
    runs_all_ = std::ranges::all_of(variants_.all(),
                                    [&](const Variant& each) { return can_run(*each.type, executor_.info()); });
    report_ = std::move(report);
    ++builds_;
    on_load_();
  }
  if (!warning.empty()) warn_(warning);
}

}  // namespace everkernel::detail
