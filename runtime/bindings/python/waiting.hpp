// Waits that answer Ctrl-C. The library's own are deaf to it and may hold a lock, so these come first. Call them
// without the GIL.
#pragma once

#include <everkernel/runtime.hpp>

#include <atomic>
#include <cstdint>
#include <memory>

#include "runtime/bindings/python/gil.hpp"
#include "runtime/executor/backoff.hpp"
#include "runtime/executor/engine.hpp"

namespace everkernel::detail {

/// Paces one wait.
class Waiting {
 public:
  explicit Waiting(const Runtime& runtime)
      : backoff_(runtime.device().kind == Device::gpu ? Backoff::eager() : Backoff::polite()) {}

  /// Throws what a signal's handler raises. It looks seldom, since another thread may be slow to give up the GIL.
  void look() {
    if (now_ns() - looked_ < 20'000'000) return;
    const GilHeld gil;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    looked_ = now_ns();
  }

  void pause() {
    look();
    backoff_.pause();
  }

 private:
  Backoff backoff_;
  std::uint64_t looked_ = now_ns();
};

/// Python's Runtime. It knows which commands may take any time, as no deadline bounds a repeat or a stream.
class WatchedRuntime : public Runtime {
 public:
  using Runtime::Runtime;

  [[nodiscard]] Engine& engine() const { return Private::engine(static_cast<const Runtime&>(*this))->here(); }
  [[nodiscard]] Queue& queue() const { return engine().queue(); }

  /// Waits until at most `left` commands are queued.
  void drain(std::uint64_t left = 0) const {
    const std::uint64_t tail = queue().tail();
    for (Waiting waiting(*this); tail > left && !queue().has_ended(tail - left);) waiting.pause();
  }

  void note_submit(const SubmitOptions& options) {
    if (options.until.empty() && options.runs.value_or(1) == 1 && !options.after) return;
    for (std::uint64_t noted = *last_open_ended_; !last_open_ended_->compare_exchange_weak(noted, queue().tail());) {
    }
  }

  /// Whether a command submitted now would be behind a repeat or a stream.
  [[nodiscard]] bool is_held_up() const { return !queue().has_ended(*last_open_ended_); }

 private:
  std::unique_ptr<std::atomic<std::uint64_t>> last_open_ended_ = std::make_unique<std::atomic<std::uint64_t>>(0);
};

using OwnedRuntime = Owned<WatchedRuntime>;

}  // namespace everkernel::detail
