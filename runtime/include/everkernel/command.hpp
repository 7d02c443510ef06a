// What goes into Runtime::submit and what comes out.
#pragma once

#include <everkernel/graph.hpp>

#include <memory>
#include <optional>
#include <span>
#include <typeinfo>

struct CUstream_st;

namespace everkernel {
namespace detail {
class Engine;
struct ProgramState;
}  // namespace detail

/// A cudaStream_t or CUstream.
using Stream = CUstream_st*;

/// A compiled Graph, resident in device memory. It does not keep its tasks' buffers alive.
class Program {
 public:
  Program() = default;

 private:
  friend struct detail::Private;
  std::shared_ptr<detail::ProgramState> state_;
};

/// Other arguments for one task of a Program, for one submit. It refers to them until `submit` has copied them.
/// Buffers may change too, as long as the task then needs no dependency that the Program lacks.
class Change {
 public:
  template <class Arguments>
  Change(const TaskId& task, const Arguments& arguments)
      : task_(task), arguments_(&arguments), type_(&typeid(Arguments)) {}

  /// Takes the arguments of `replacement`, a task of the same type.
  Change(const TaskId& task, const Task& replacement) : task_(task), replacement_(&replacement) {}

 private:
  friend struct detail::Private;
  TaskId task_;
  const void* arguments_ = nullptr;
  const std::type_info* type_ = nullptr;
  const Task* replacement_ = nullptr;
};

/// One submit takes at most this many Changes, with at most this many bytes of arguments together.
inline constexpr std::size_t kMaxChanges = 32;
inline constexpr std::size_t kMaxChangeBytes = 16 * 1024;

struct SubmitOptions {
  /// Runs the command again and again until this word is not zero at the end of a run. Tasks may set it, and so may
  /// the host if it is in Memory::host.
  Span<const std::uint32_t> until{};
  /// The most runs, at least 1. By default one, or no limit with `until`.
  std::optional<std::uint32_t> runs{};
  /// Starts only after the work now in this stream. It costs a launch. The CPU executor refuses it.
  std::optional<Stream> after{};
};

/// Stands for one submitted command. Commands run, and complete, in the order of their submits.
class Ticket {
 public:
  /// A ticket for nothing, which is complete.
  Ticket() = default;

  /// Returns when the command has completed and all that it wrote is visible. Throws DeviceError if it failed.
  void wait() const;

  /// Whether the command has completed, without waiting for it. Throws DeviceError if it failed.
  [[nodiscard]] bool ready() const;

 private:
  friend class detail::Engine;
  Ticket(std::shared_ptr<detail::Engine> engine, std::uint64_t number) : engine_(std::move(engine)), number_(number) {}

  std::shared_ptr<detail::Engine> engine_;
  std::uint64_t number_ = 0;
};

}  // namespace everkernel
