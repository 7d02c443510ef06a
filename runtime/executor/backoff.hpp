// How host threads wait.
#pragma once

#include <chrono>
#include <cstdint>
#include <thread>

#include "device/protocol/clock.hpp"

namespace everkernel::detail {

/// Spins, then yields, then sleeps.
class Backoff {
 public:
  /// For a wait on threads that may need this core.
  static Backoff polite() { return {0, 200'000}; }
  /// For a wait on the GPU, long enough for any model's token.
  static Backoff eager() { return {20'000'000, 40'000'000}; }

  void pause() {
    const std::uint64_t waited = now_ns() - began_;
    if (waited > sleep_after_ns_) {
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    } else if (waited >= yield_after_ns_) {
      std::this_thread::yield();
    }
  }

 private:
  Backoff(std::uint64_t yield_after_ns, std::uint64_t sleep_after_ns)
      : yield_after_ns_(yield_after_ns), sleep_after_ns_(sleep_after_ns) {}

  std::uint64_t began_ = now_ns();
  std::uint64_t yield_after_ns_;
  std::uint64_t sleep_after_ns_;
};

}  // namespace everkernel::detail
