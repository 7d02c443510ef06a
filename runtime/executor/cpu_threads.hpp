// The threads that stand for SMs. They sleep between launches, so a launch needs no memory and cannot fail.
#pragma once

#include <array>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "device/protocol/layout.hpp"

namespace everkernel::detail {

class CpuThreads {
 public:
  using Job = std::function<void(const Launch& launch, std::uint32_t sm)>;

  /// Throws DeviceError if the system refuses a thread.
  CpuThreads(int sms, Job job);
  CpuThreads(const CpuThreads&) = delete;
  CpuThreads& operator=(const CpuThreads&) = delete;
  ~CpuThreads() { stop(); }

  /// Starts when all threads have ended the launch before, which must have begun.
  void launch(const Launch& launch);
  bool idle();

 private:
  void serve(std::uint32_t sm);
  void stop();

  std::uint64_t sms_;
  Job job_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::array<Launch, 2> launches_{};  // One may still be leaving when the next comes.
  std::uint64_t launched_ = 0;
  std::uint64_t jobs_done_ = 0;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace everkernel::detail
