// The host's side of the protocol: submits commands, launches and parks the kernel, and notices when it has failed.
#pragma once

#include <array>
#include <atomic>
#include <mutex>
#include <optional>
#include <vector>

#include "device/protocol/watchdog.hpp"
#include "runtime/executor/backoff.hpp"
#include "runtime/executor/diagnosis.hpp"
#include "runtime/executor/executor.hpp"
#include "runtime/executor/task_names.hpp"

namespace everkernel::detail {

/// `has_ended`, `wait` and the three about failures are for any thread. All else is for one that holds the mutex.
class Queue {
 public:
  /// All numbers of the protocol start from `origin`.
  Queue(Executor& executor, std::recursive_mutex& mutex, const RuntimeOptions& options, std::uint32_t origin,
        const TraceMemory& trace, ViewNamer name_view);
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  ~Queue();

  /// Waits for a free slot, and returns its body for the caller to fill.
  Byte* reserve();
  /// Returns the command's number.
  std::uint64_t submit(Command command, SharedTaskNames names, const std::optional<Stream>& after);

  /// Whether the command has completed or failed, without waiting for it.
  bool has_ended(std::uint64_t number);
  void wait(std::uint64_t number);
  void throw_if_failed(std::uint64_t number);
  /// Throws the earliest of the failures that no call has thrown yet, and counts them all as thrown.
  void throw_unseen_failure();
  /// Why no command can run: the device is lost, or a task that has timed out has not ended. Else null.
  std::exception_ptr lasting_failure();

  /// Waits until no command runs. Throws Timeout while a task that has timed out still does.
  void drain();
  /// Also waits for the kernel to exit.
  void park();
  /// Parks for the last time. Nobody may be left to end a repeat, so one without a limit gets only kClosingNs more.
  void close();
  void run_before(Stream stream);

  // For later launches. Only while the kernel is parked.
  void set_blocks(int blocks);
  void set_trace(const TraceMemory& trace) { launch_.trace = trace; }

  [[nodiscard]] std::uint64_t tail() const { return tail_; }
  /// The last command that can no longer touch memory. Like `tail`, it is for any thread.
  [[nodiscard]] std::uint64_t completed() const;
  [[nodiscard]] std::uint64_t launches() const { return launches_; }
  /// Of the kernel. In the protocol, each counts as an SM.
  [[nodiscard]] int blocks() const { return static_cast<int>(launch_.sms); }
  /// Grows when a failure has left the counters of all Programs meaningless.
  [[nodiscard]] std::uint64_t generation() const { return generation_; }
  /// Whether nothing runs and nothing is about to.
  [[nodiscard]] bool is_empty() const { return !failed_ && completed() == tail_; }

 private:
  static constexpr std::uint64_t kClosingNs = 2'000'000'000;

  struct Failure {
    std::uint64_t first;
    std::uint64_t last;
    std::exception_ptr error;
    bool thrown = false;
  };

  [[nodiscard]] Backoff backoff() const;
  void launch();
  /// Sets the protocol's words as if all commands so far had completed. Only while the kernel is parked.
  void reset();
  /// After a failure, waits for the kernel to exit and resets. Throws if it does not exit, or the device is lost.
  void recover();
  /// Looks at the kernel's Health, and fails the unfinished commands if it has aborted, faulted or stood still.
  void examine();
  /// Sets a flag of the Health while the kernel may be running.
  void raise(std::uint64_t& flag);
  bool await_idle(std::uint64_t limit_ns, Backoff waiting = Backoff::polite());
  [[nodiscard]] std::uint64_t longest_wait_to_start_ns() const;
  [[nodiscard]] std::exception_ptr could_not_start() const;
  void lose_device(const DeviceError& error);
  void fail(std::exception_ptr error);
  void set_lasting_failure(std::exception_ptr error);

  Executor& executor_;
  std::recursive_mutex& mutex_;
  ViewNamer name_view_;
  Allocation host_memory_;
  Allocation device_memory_{};
  Launch launch_;  // The latest.
  std::uint64_t launches_ = 0;
  std::uint64_t generation_ = 0;
  std::atomic<std::uint64_t> tail_;
  std::array<SharedTaskNames, kQueueSlots> names_;
  std::uint64_t last_after_stream_ = 0;  // The last command that waits for a stream.
  bool closing_ = false;
  bool stream_waits_ = false;  // For the end of the latest launch, which must therefore take no more commands.

  // When to examine: `completed` has stood at the first since the time in the second.
  std::atomic<std::uint64_t> seen_completed_ = 0;
  std::atomic<std::uint64_t> quiet_since_ = 0;
  Stillness stillness_;
  std::unique_ptr<Health> health_ = std::make_unique<Health>();

  bool failed_ = false;      // And not yet recovered.
  std::exception_ptr lost_;  // Why the device cannot be used again.
  std::atomic<std::uint64_t> failed_up_to_ = 0;
  std::mutex failures_mutex_;
  std::vector<Failure> failures_;
  std::exception_ptr lasting_failure_;
};

}  // namespace everkernel::detail
