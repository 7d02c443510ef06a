#include "runtime/decode/exit_gate.hpp"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <mutex>
#include <new>
#include <thread>

namespace everkernel::detail {
namespace {

/// A submit may wait behind a command that never ends, and must not keep the process alive.
constexpr std::chrono::seconds kLongestWaitAtExit{2};

struct GateState {
  std::atomic<bool> is_closed = false;
  std::atomic<int> inside = 0;
};

GateState& gate_state() {
  static GateState state;
  return state;
}

void close_gate() {
  if (gate_state().is_closed.exchange(true)) return;
  const auto deadline = std::chrono::steady_clock::now() + kLongestWaitAtExit;
  while (gate_state().inside > 0 && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
}

}  // namespace

void ExitGate::install() {
  static std::once_flag once;
  // A child of `fork` has none of the threads.
  std::call_once(once, [] { pthread_atfork(nullptr, nullptr, [] { gate_state().inside = 0; }); });
  // Each time, since the driver may have been loaded after the last.
  if (std::atexit(close_gate) != 0) throw std::bad_alloc();
}

bool ExitGate::is_closed() { return gate_state().is_closed; }

ExitGate::ExitGate() { ++gate_state().inside; }

ExitGate::~ExitGate() { --gate_state().inside; }

}  // namespace everkernel::detail
