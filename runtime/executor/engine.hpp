// What the copies of a Runtime share.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "jit/os/process.hpp"
#include "runtime/executor/allocator.hpp"
#include "runtime/executor/kernel_builder.hpp"
#include "runtime/executor/program.hpp"
#include "runtime/executor/queue.hpp"
#include "runtime/executor/trace_buffer.hpp"
#include "runtime/executor/waiter.hpp"

namespace everkernel::detail {

/// Any thread may call any function.
class Engine : public std::enable_shared_from_this<Engine> {
 public:
  /// Tests may start all numbers of the protocol from `origin`, to cross their wrap, and bring their own `executor`.
  static std::shared_ptr<Engine> make(const RuntimeOptions& options, std::uint32_t origin = 0,
                                      std::unique_ptr<Executor> executor = nullptr);

  /// Every use starts here. Throws DeviceError in a child of `fork`, which has neither the threads nor the GPU.
  Engine& here() {
    fork_mark_.refuse_child();
    return *this;
  }

  [[nodiscard]] const DeviceInfo& device() const { return executor_->info(); }
  Statistics statistics();
  KernelReport kernel_report();

  void warn(const std::string& text) const { on_warning_(text); }

  [[nodiscard]] Waiter waiter() const { return {interrupt_, device().kind == Device::gpu}; }
  /// Most waits hold the mutex, and cannot be interrupted. This one comes before them if there is a hook that could,
  /// and ends when only `left` of the submitted commands have not.
  void await_commands(std::uint64_t left = 0);

  std::shared_ptr<void> allocate(std::size_t bytes, Memory where) {
    return allocator_.allocate(bytes, where, shared_from_this());
  }
  std::size_t free_bytes() { return allocator_.free_bytes(); }
  void copy(void* to, const void* from, std::size_t bytes);
  void park();
  /// Parks for the last time, which also ends a repeat that has no limit.
  void close();
  void run_before(Stream stream);
  Timeline take_trace();
  Queue& queue() { return here().queue_; }

  void install(const std::shared_ptr<const TypeRecord>& type, std::shared_ptr<const TypeRecord> code);
  /// With `branches`, also for Graphs that have loops or conditions.
  void prepare(std::span<const Task> tasks, bool branches = false);

  /// It must have been prepared for.
  std::shared_ptr<ProgramState> compile(const std::shared_ptr<GraphState>& graph);
  Ticket submit(ProgramState& program, std::span<const Change> changes, const SubmitOptions& options);
  Ticket submit(const Task& task, const SubmitOptions& options);

 private:
  Engine(const RuntimeOptions& options, std::uint32_t origin, std::unique_ptr<Executor> executor);
  static void destroy(Engine* engine) noexcept;
  /// Deals out a Program's tiles to so many blocks, and gives it memory.
  void place_on(ProgramState& program, int blocks);
  /// Fits a Program to the kernel, if that has changed. No queued command uses it then.
  void fit_to_kernel(ProgramState& program, bool may_wait);
  /// Does so for all, while a new kernel is still parked, so that no submit has to allocate.
  void fit_programs();
  /// Writes it to the device again, after that or a failure.
  void refresh(ProgramState& program);

  ForkMark fork_mark_;
  std::unique_ptr<Executor> executor_;
  std::uint32_t origin_;
  std::function<void(const std::string&)> on_warning_;
  std::function<bool()> interrupt_;

  // Recursive, because the Queue takes it inside a wait, whether or not the waiting thread holds it already.
  std::recursive_mutex mutex_;
  TraceBuffer trace_;
  Queue queue_;
  Allocator allocator_;
  KernelBuilder kernel_;
  std::vector<std::weak_ptr<ProgramState>> programs_;
};

}  // namespace everkernel::detail
