// KernelBuilder: a Runtime's set of task types, and the kernel that is compiled from it.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "runtime/executor/allocator.hpp"
#include "runtime/executor/trace_buffer.hpp"
#include "runtime/executor/variant_table.hpp"

namespace everkernel::detail {

/// What got worse from one kernel to the next, or nothing.
std::string regressions(const KernelReport& before, const KernelReport& after);

class KernelBuilder {
 public:
  /// `mutex` is the one that guards `executor`. `on_load` is called under it, before a new kernel can run.
  KernelBuilder(Executor& executor, std::unique_ptr<Compiler> compiler, Allocator& allocator, Queue& queue,
                TraceBuffer& trace, std::recursive_mutex& mutex, const std::function<void(const std::string&)>& warn,
                std::function<void()> on_load)
      : executor_(executor),
        compiler_(std::move(compiler)),
        allocator_(allocator),
        queue_(queue),
        trace_(trace),
        mutex_(mutex),
        warn_(warn),
        on_load_(std::move(on_load)) {}

  // For any thread that does not hold the mutex.
  void install(const std::shared_ptr<const TypeRecord>& type, std::shared_ptr<const TypeRecord> code);
  void prepare(std::span<const Task> tasks, bool branches);
  /// Whether `prepare` would compile for them, and so wait for the commands.
  bool lacks(std::span<const Task> tasks, bool branches);

  // For one that does.
  [[nodiscard]] const VariantTable& variants() const { return variants_; }
  [[nodiscard]] const TypeRecord& code_of(std::uint16_t variant) const { return *variants_.all()[variant].type; }
  /// As an Instruction holds it. Throws InvalidArgument.
  [[nodiscard]] std::uint32_t count_tiles(std::uint16_t variant, const void* arguments) const;
  /// Throws InvalidArgument if a view is misaligned.
  void require_aligned(std::uint16_t variant, const void* arguments) const;
  /// False on the CPU executor if it holds a type without a CPU version, which it does to check the device code.
  [[nodiscard]] bool runs_all() const { return runs_all_; }
  /// Throws InvalidArgument for such a type.
  void require_runnable(std::uint16_t variant) const;
  [[nodiscard]] const KernelReport& report() const { return report_; }
  [[nodiscard]] std::uint64_t builds() const { return builds_; }

 private:
  void rebuild(VariantTable table, bool branches);

  Executor& executor_;
  std::unique_ptr<Compiler> compiler_;
  Allocator& allocator_;
  Queue& queue_;
  TraceBuffer& trace_;
  std::recursive_mutex& mutex_;
  const std::function<void(const std::string&)>& warn_;
  std::function<void()> on_load_;

  // Held through a compile, which keeps no other thread from submitting. Taken before `mutex_`.
  std::mutex compiler_mutex_;
  // Changed under both mutexes.
  VariantTable variants_;
  bool follows_branches_ = false;
  std::vector<std::vector<ViewField>> views_;  // Of each variant.
  Occupancy occupancy_;
  bool runs_all_ = true;
  KernelReport report_;
  std::uint64_t builds_ = 0;
};

}  // namespace everkernel::detail
