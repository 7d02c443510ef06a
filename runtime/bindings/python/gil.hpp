// The library takes locks and calls back from its own threads, so it never waits with the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include <chrono>
#include <memory>
#include <thread>

#include "runtime/decode/wait_hook.hpp"

namespace everkernel::detail {

namespace nb = nanobind;

/// While it shuts down, Python before 3.14 ends a daemon thread that asks for the GIL, by an unwinding that would
/// abort the process at the first destructor. This puts the thread to sleep instead, as later versions do.
template <class Function>
auto or_sleep(Function take_gil) noexcept {
  try {
    return take_gil();
  } catch (...) {
    for (;;) std::this_thread::sleep_for(std::chrono::hours(1));
  }
}

class GilReleased {
 public:
  GilReleased() = default;
  GilReleased(const GilReleased&) = delete;
  GilReleased& operator=(const GilReleased&) = delete;
  ~GilReleased() {
    or_sleep([&] { PyEval_RestoreThread(state_); });
  }

 private:
  WaitHook hides_outer_hook_;
  PyThreadState* state_ = PyEval_SaveThread();
};

/// For a call of a Request or a Decoder that seldom waits, and releases the GIL only if it does. Beside a busy thread,
/// getting the GIL back takes 5 ms, which is many tokens.
class GilReleasedToWait {
 public:
  GilReleasedToWait() = default;
  GilReleasedToWait(const GilReleasedToWait&) = delete;
  GilReleasedToWait& operator=(const GilReleasedToWait&) = delete;
  ~GilReleasedToWait() {
    if (state_ != nullptr) or_sleep([&] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* state_ = nullptr;
  WaitHook hook_{[this] { state_ = PyEval_SaveThread(); }};
};

/// For any thread, whether it has the GIL or not.
class GilHeld {
 public:
  GilHeld() = default;
  GilHeld(const GilHeld&) = delete;
  GilHeld& operator=(const GilHeld&) = delete;
  ~GilHeld() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_ = or_sleep([] { return PyGILState_Ensure(); });
};

using WithoutGil = nb::call_guard<GilReleased>;

template <class Function>
auto without_gil(Function function) {
  const GilReleased released;
  return function();
}

template <class Function>
auto seldom_waiting(Function function) {
  const GilReleasedToWait released;
  return function();
}

/// Runs the handlers of the signals that have come, and throws what one raises. It needs the GIL.
inline void raise_signals() {
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

/// An object of the library in Python's hands. Its destructor too may wait for a lock or a command.
template <class T, class Release = GilReleased>
class Owned {
 public:
  explicit Owned(T object) : object_(std::make_unique<T>(std::move(object))) {}
  Owned(Owned&&) noexcept = default;
  Owned& operator=(Owned&&) = delete;
  ~Owned() {
    if (!object_) return;
    const Release released;
    object_.reset();
  }

  T& operator*() const { return *object_; }
  T* operator->() const { return object_.get(); }

 private:
  std::unique_ptr<T> object_;
};

/// A Python object in the library's hands.
inline std::shared_ptr<PyObject> shared_reference(nb::handle object) {
  return {object.inc_ref().ptr(), [](PyObject* last) {
            const GilHeld gil;
            Py_DECREF(last);
          }};
}

}  // namespace everkernel::detail
