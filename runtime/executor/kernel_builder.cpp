#include "runtime/executor/kernel_builder.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "runtime/graph/private.hpp"

namespace everkernel::detail {
namespace {

void require_cpu_version(const TypeRecord& type, const DeviceInfo& device) {
  if (device.kind == Device::cpu && !type.definition.cpu) {
    throw InvalidArgument(fmt::format(
        "Task type \"{}\" has no CPU version, and this Runtime runs on the CPU. Give its definition a `cpu` function, "
        "or use a GPU.",
        type.definition.name));
  }
}

/// What got worse from one kernel to the next, or nothing.
std::string regressions(const KernelReport& before, const KernelReport& after) {
  std::string text;
  if (after.spill_bytes > before.spill_bytes) {
    text += fmt::format("The kernel now spills {} bytes of registers per thread. ", after.spill_bytes);
  }
  if (after.serialised_wgmma && !before.serialised_wgmma) {
    text +=
        "The compiler now serialises wgmma in the whole kernel; printf, assert or a function that is not inlined "
        "can cause that. ";
  }
  return text;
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

void KernelBuilder::install(const std::shared_ptr<const TypeRecord>& type, std::shared_ptr<const TypeRecord> code) {
  require_cpu_version(*code, executor_.info());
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
    require_cpu_version(*type, executor_.info());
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

  std::string warning = regressions(report_, report);
  if (!warning.empty()) warning += "New in it:" + newcomers(variants_, table);
  {
    const std::lock_guard lock(mutex_);
    allocator_.park();
    executor_.load(table.all(), kernel ? &*kernel : nullptr);
    std::swap(variants_, table);
    follows_branches_ = branches;
    report_ = std::move(report);
    ++builds_;
  }
  if (!warning.empty()) warn_(warning);
}

}  // namespace everkernel::detail
