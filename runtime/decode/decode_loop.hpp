// DecodeLoop: the Scheduler behind a lock, stepped by one thread at a time, and the callbacks that a step makes.
#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "jit/os/process.hpp"
#include "runtime/decode/scheduler.hpp"

namespace everkernel::detail {

/// The caller's code may do anything, so it is neither called nor destroyed under the lock.
struct Callbacks {
  decltype(RequestOptions::on_token) on_token;
  decltype(RequestOptions::on_finish) on_finish;
};

/// How a step goes about it.
enum class Pace : std::uint8_t {
  waits,       ///< Decoder::step.
  polls,       ///< Decoder::try_step.
  only_lands,  ///< The same, but it submits nothing, and so cannot wait for room in the queue.
};

class DecodeLoop {
 public:
  using Lock = std::unique_lock<std::mutex>;

  DecodeLoop(const Model& model, const DecoderOptions& options);

  [[nodiscard]] const Model& model() const { return model_; }
  [[nodiscard]] Capacity capacity() const { return {model_.info(), scheduler_.sizes().longest, final_hidden_}; }

  /// Guards the scheduler and all sequences. Throws DeviceError in a child of `fork`.
  [[nodiscard]] Lock lock() {
    fork_mark_.refuse_child();
    return Lock(mutex_);
  }
  [[nodiscard]] bool is_in_child() const { return fork_mark_.is_in_child(); }
  Scheduler& scheduler() { return scheduler_; }

  /// It lets go of the lock while it waits and while it calls back.
  bool step(Lock& lock, Pace pace);
  /// How many steps have ended a flight, and are through with their callbacks.
  [[nodiscard]] std::uint64_t fruitful_steps() const { return fruitful_steps_; }

 private:
  bool advance(Lock& lock, Pace pace);
  void call_back(Lock& lock);

  ForkMark fork_mark_;
  Model model_;
  bool final_hidden_;
  Scheduler scheduler_;
  std::mutex mutex_;
  std::condition_variable step_ended_;
  std::thread::id stepper_;
  std::uint64_t ended_steps_ = 0;
  std::uint64_t fruitful_steps_ = 0;
};

/// What the copies of one Request share.
struct RequestState {
  /// A request that continues `original`, or is new if that is null. Throws InvalidArgument.
  static Request make(std::shared_ptr<DecodeLoop> loop, const Sequence* original, const Input& input,
                      const RequestOptions& options);
  static Request handle(std::shared_ptr<RequestState> state) { return Request(std::move(state)); }

  explicit RequestState(std::shared_ptr<DecodeLoop> owner) : loop(std::move(owner)) {}
  RequestState(const RequestState&) = delete;
  RequestState& operator=(const RequestState&) = delete;
  ~RequestState();

  std::shared_ptr<DecodeLoop> loop;
  std::shared_ptr<Sequence> sequence = std::make_shared<Sequence>();
  std::shared_ptr<const Callbacks> callbacks;
};

}  // namespace everkernel::detail
