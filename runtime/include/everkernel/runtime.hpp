// Runtime: owns memory and runs Programs, on the resident GPU kernel or on CPU threads.
#pragma once

#include <everkernel/buffer.hpp>
#include <everkernel/command.hpp>
#include <everkernel/graph.hpp>
#include <everkernel/options.hpp>
#include <everkernel/trace.hpp>

#include <initializer_list>
#include <ranges>
#include <span>
#include <vector>

namespace everkernel {

/// A handle: copies share one device, queue and kernel, which live as long as anything made from them.
/// Any thread may call any function, but no child of `fork`. See docs/runtime.md.
class Runtime {
 public:
  /// Throws DeviceError if the GPU cannot be used, and CompileError if NVRTC is needed and missing.
  explicit Runtime(const RuntimeOptions& options = {});

  [[nodiscard]] const DeviceInfo& device() const;
  [[nodiscard]] Statistics statistics() const;
  [[nodiscard]] KernelReport kernel_report() const;

  /// `count` elements, all bits zero, aligned to 256 bytes. Throws OutOfMemory.
  /// On a GPU it may wait for the submitted commands, and so throw Timeout behind a task that does not return.
  template <class T>
  Buffer<T> allocate(std::size_t count, Memory where = Memory::device) {
    return {allocate_bytes(count, detail::kElementBytes<T>, where), count};
  }

  /// A new Buffer that holds a copy of `values`.
  template <std::ranges::contiguous_range Values>
  auto upload(const Values& values) {
    auto buffer = allocate<std::ranges::range_value_t<Values>>(std::ranges::size(values));
    upload(buffer, values);
    return buffer;
  }

  /// Waits for the submitted commands, then copies `values` to the start of `to`.
  template <std::ranges::contiguous_range Values>
  void upload(Span<void> to, const Values& values) {
    const auto bytes = std::as_bytes(std::span(values));
    copy(to, {bytes.data(), bytes.size()});
  }

  /// Waits for the submitted commands, then copies `from` to the host.
  template <class T>
  std::vector<std::remove_const_t<T>> download(const Span<T>& from) {
    std::vector<std::remove_const_t<T>> values(from.size());
    copy({values.data(), from.bytes()}, from);
    return values;
  }

  /// Waits for the submitted commands, then copies `from` to the start of `to`. Either may be ordinary host memory.
  /// Throws InvalidArgument if `to` is smaller, and the DeviceError of a failed command if no Ticket has thrown it.
  void copy(Span<void> to, Span<const void> from);

  /// Registers a task type and compiles it into the kernel.
  /// Throws CompileError or InvalidArgument, and then nothing has changed.
  template <class Arguments>
  TaskType<Arguments> add_type(TypeDefinition<Arguments> definition) {
    TaskType<Arguments> type(std::move(definition));
    install(type.record_, type.record_);
    return type;
  }

  /// Gives `type` new code, in existing Programs too, once the submitted commands have completed with the old.
  /// The scope stays. Throws like add_type, and then the old code stays.
  template <class Arguments>
  void replace_type(const TaskType<Arguments>& type, std::type_identity_t<TypeDefinition<Arguments>> definition) {
    install(type.record_, detail::make_record(std::move(definition)));
  }

  /// Compiles what the kernel lacks for these tasks, in one go, so that tasks of their types can be submitted.
  void prepare(std::span<const Task> tasks);
  void prepare(const Task& task) { prepare({&task, 1}); }

  /// Plans the Graph, and compiles what the kernel lacks for it. Throws CompileError or InvalidArgument.
  Program compile(const Graph& graph);

  /// The same for several Graphs, with one run of the compiler.
  std::vector<Program> compile(std::span<const Graph> graphs);

  /// Queues a command. It never compiles. It waits while 64 commands are queued already, or another thread parks.
  /// Throws InvalidArgument, or the DeviceError of a GPU that is lost or stuck, and then nothing was queued.
  Ticket submit(const Program& program, const SubmitOptions& options = {}) { return submit(program, {}, options); }
  Ticket submit(const Program& program, std::span<const Change> changes, const SubmitOptions& options);
  Ticket submit(const Task& task, const SubmitOptions& options = {});

  /// Waits for the submitted commands, then for the kernel to exit. The next submit launches it again.
  void park();

  /// Makes later work in `stream` wait for the submitted commands, without blocking. The CPU executor refuses it.
  void run_before(Stream stream);

  /// Parks, and returns what has been recorded since the last call. Throws InvalidArgument if the Runtime was made
  /// without RuntimeOptions::trace_tasks.
  Trace take_trace();

 private:
  friend struct detail::Private;
  std::shared_ptr<void> allocate_bytes(std::size_t count, std::size_t element_bytes, Memory where);
  void install(const std::shared_ptr<const detail::TypeRecord>& type, std::shared_ptr<const detail::TypeRecord> code);

  std::shared_ptr<detail::Engine> engine_;
};

}  // namespace everkernel
