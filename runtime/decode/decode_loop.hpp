// DecodeLoop: a Scheduler and its Runner behind a lock, stepped by one thread at a time, and the callbacks of a step.
//
// A step has two parts: advancing the device, and calling back. A caller's step does both. Each of the loop's own two
// threads does one.
#pragma once

#include <atomic>
#include <condition_variable>
#include <list>
#include <memory>
#include <mutex>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "jit/os/process.hpp"
#include "runtime/decode/runner/runner.hpp"
#include "runtime/decode/scheduler.hpp"
#include "runtime/decode/wait_hook.hpp"
#include "runtime/executor/waiter.hpp"

namespace everkernel::detail {

class DecodeLoop;
class Engine;

/// What the copies of one Request share. The loop's lock guards it.
///
/// Callbacks and their exceptions are the caller's code, which may do anything. So they, and the turns and requests
/// that own them, are neither called nor destroyed under that lock.
struct RequestState {
  explicit RequestState(std::weak_ptr<DecodeLoop> owner) : loop(std::move(owner)) {}
  RequestState(const RequestState&) = delete;
  RequestState& operator=(const RequestState&) = delete;
  /// Cancels it, and releases its memory.
  ~RequestState();

  std::weak_ptr<DecodeLoop> loop;
  std::shared_ptr<Sequence> sequence = std::make_shared<Sequence>();
  std::shared_ptr<TurnState> turn;
  std::vector<std::shared_ptr<TurnState>> earlier_turns;  ///< Those that someone may still read.
  bool has_on_token = false;                              ///< For the latest turn.
  int listeners = 0;                                      ///< Its turns whose callbacks are not through.
  int due_listeners = 0;                                  ///< Those of them that have a call to make.
};

class DecodeLoop : public std::enable_shared_from_this<DecodeLoop> {
 public:
  using Lock = std::unique_lock<std::mutex>;

  static std::shared_ptr<DecodeLoop> make(const Model& model, const DecoderOptions& options);

  [[nodiscard]] const Model& model() const { return model_; }
  [[nodiscard]] const Sizes& sizes() const { return sizes_; }
  [[nodiscard]] bool is_in_child() const { return fork_mark_.is_in_child(); }
  [[nodiscard]] Waiter waiter() const;
  [[nodiscard]] std::string device_error() const;

  void start_threads();
  void stop_threads();

  /// Begins a turn of the request, on a copy of `original` if there is one. If it throws, nothing has changed.
  void start(const std::shared_ptr<RequestState>& request, const Sequence* original, const Input& input,
             const RequestOptions& options);

  /// Guards all that follows. Throws DeviceError in a child of `fork`.
  [[nodiscard]] Lock lock() {
    fork_mark_.refuse_child();
    if (Lock quick(mutex_, std::try_to_lock); quick) return quick;
    WaitHook::call();
    return Lock(mutex_);
  }
  [[nodiscard]] bool has_threads() const { return has_threads_; }
  [[nodiscard]] const Scheduler& scheduler() const { return scheduler_; }
  /// For a call that may give the stepping thread work.
  Scheduler& changed_scheduler();

  /// Decoder::step, or Decoder::try_step without a `waiter`. It lets go of the lock while it waits or calls back.
  bool step(Lock& lock, Waiter* waiter);

 private:
  /// A turn's callbacks. They keep its request alive until they have been told of its end.
  struct Listener {
    std::shared_ptr<RequestState> request;
    std::shared_ptr<TurnState> turn;
    decltype(RequestOptions::on_token) on_token;
    decltype(RequestOptions::on_finish) on_finish;
    bool is_due = false;
    bool was_called = false;  ///< Since it last came to the front of those that are due.
  };
  using Listeners = std::list<Listener>;

  DecodeLoop(const Model& model, const DecoderOptions& options);
  static void destroy(DecodeLoop* loop) noexcept;

  void advance_for_ever();
  void call_back_for_ever(const std::weak_ptr<DecodeLoop>& weak);
  void end_part(std::thread::id& part);
  void await_other_step(Lock& lock, Waiter& waiter);
  bool advance(Lock& lock, Waiter* waiter);
  bool submit_plans();
  void fail_queued(const std::exception_ptr& error);
  void set_due(Listeners::iterator listener, bool is_due);
  void call_back(Lock& lock);
  void call_back_in_turn(Lock& lock);
  bool fail_turn(const Listener& listener, const std::exception_ptr& error);

  ForkMark fork_mark_;
  Model model_;
  std::shared_ptr<Engine> engine_;
  bool final_hidden_;
  Sizes sizes_;
  Runner runner_;  // First, so that a cache that does not fit is refused before the Scheduler lists its pages.
  Scheduler scheduler_;
  std::mt19937_64 seeds_;
  std::uint64_t room_after_ = 0;  // If not 0, the command after whose end the queue has room for a step.

  Listeners quiet_;
  Listeners due_;  // In the order in which they became so.

  std::mutex mutex_;
  std::condition_variable step_ended_;
  std::thread::id advancer_;  // The threads that are in the two parts of a step, if any.
  std::thread::id caller_;
  std::uint64_t ended_steps_ = 0;  // Or parts of one.

  // Once started, the threads stay, and sleep while `has_threads_` is false. They do not keep the loop alive.
  std::thread advancing_thread_;
  std::thread calling_thread_;
  std::condition_variable may_advance_;
  std::condition_variable may_call_;
  bool has_threads_ = false;
  bool is_closing_ = false;
  std::atomic<bool> has_news_ = false;  // Since the advancing thread last looked. Its wait for a step ends with any.
};

}  // namespace everkernel::detail
