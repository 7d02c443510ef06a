// What the GPU and the CPU executor each provide: memory, and launches of the protocol's far side.
#pragma once

#include <everkernel/buffer.hpp>
#include <everkernel/command.hpp>
#include <everkernel/options.hpp>

#include <memory>
#include <optional>
#include <span>

#include "device/protocol/layout.hpp"
#include "jit/compiler.hpp"

namespace everkernel::detail {

class Driver;

struct Allocation {
  void* address;
  std::size_t bytes;
  Memory where;
};

/// Its caller takes care that one thread at a time uses it.
class Executor {
 public:
  Executor() = default;
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;
  virtual ~Executor() = default;

  [[nodiscard]] virtual const DeviceInfo& info() const = 0;
  [[nodiscard]] virtual std::uint64_t driver_calls() const = 0;

  /// What its device code is compiled for, if it needs any.
  [[nodiscard]] virtual std::optional<Target> target() const = 0;

  /// Zeroed. Throws OutOfMemory.
  virtual Allocation allocate(std::size_t bytes, Memory where) = 0;
  /// The same, but it is zeroed only once `has_zeroed` says so. That may need an SM, for which a GPU has to wait.
  virtual Allocation begin_allocating(std::size_t bytes, Memory where) { return allocate(bytes, where); }
  virtual bool has_zeroed() { return true; }
  /// Only while idle.
  virtual void free(const Allocation& allocation) noexcept = 0;
  /// What is left of the device's memory, if others may take of it too.
  virtual std::optional<std::size_t> free_bytes() { return std::nullopt; }
  /// Whether this is managed memory that the host may not touch while any kernel runs.
  virtual bool is_exclusive(const void* /*address*/) { return false; }
  /// Works beside a resident kernel, and returns when done.
  virtual void copy(void* to, const void* from, std::size_t bytes) = 0;
  /// The same for words that the kernel may be using.
  virtual void copy_live(std::uint64_t* to, const std::uint64_t* from, std::size_t words) = 0;

  /// Only while idle. `kernel` is null if there is no compiler.
  virtual void load(std::span<const Variant> variants, const Kernel* kernel) = 0;
  /// How many blocks of the kernel that is loaded run on each SM.
  [[nodiscard]] virtual int blocks_per_sm() const { return 1; }
  /// Starts when the launches before it have ended.
  virtual void launch(const Launch& launch) = 0;
  /// Whether all launches have ended. Throws DeviceError if the device has failed for good.
  virtual bool idle() = 0;

  /// Later launches wait for the work now in `stream`.
  virtual void run_after(Stream stream) = 0;
  /// Later work in `stream` waits for the launches so far.
  virtual void run_before(Stream stream) = 0;

  /// What the CPU version of a task threw first since the last call.
  virtual std::string take_exception() { return ""; }
};

/// Null if there is no GPU. Throws DeviceError if there is one that cannot be used.
std::unique_ptr<Executor> make_gpu_executor(const RuntimeOptions& options);
std::unique_ptr<Executor> make_gpu_executor(std::unique_ptr<Driver> driver, const RuntimeOptions& options);
std::unique_ptr<Executor> make_cpu_executor(const RuntimeOptions& options);
/// For RuntimeOptions::compile_for.
std::unique_ptr<Executor> make_absent_gpu(const RuntimeOptions& options);

/// Throws DeviceError, with the reason, if everkernel cannot run on this GPU.
void check_usable(const DeviceInfo& gpu, bool launches_cooperatively);

/// As "1.5 GiB".
std::string readable_bytes(std::size_t bytes);

}  // namespace everkernel::detail
