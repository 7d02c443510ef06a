#include "runtime/executor/cpu_threads.hpp"

#include <everkernel/error.hpp>

#include <fmt/core.h>

namespace everkernel::detail {

CpuThreads::CpuThreads(int sms, Job job) : sms_(sms), job_(std::move(job)) {
  try {
    for (std::uint32_t sm = 0; sm < sms_; ++sm) threads_.emplace_back([this, sm] { serve(sm); });
  } catch (const std::exception& error) {
    stop();
    throw DeviceError(
        fmt::format("The CPU executor cannot start {} threads ({}). Lower RuntimeOptions::sms.", sms, error.what()));
  }
}

void CpuThreads::launch(const Launch& launch) {
  const std::lock_guard lock(mutex_);
  launches_[launched_++ % 2] = launch;
  changed_.notify_all();
}

bool CpuThreads::idle() {
  const std::lock_guard lock(mutex_);
  return jobs_done_ == launched_ * sms_;
}

void CpuThreads::serve(std::uint32_t sm) {
  std::unique_lock lock(mutex_);
  for (std::uint64_t served = 0;; ++served) {
    changed_.wait(lock, [&] { return launched_ > served ? jobs_done_ >= served * sms_ : stopping_; });
    if (launched_ == served) return;
    const Launch launch = launches_[served % 2];
    lock.unlock();
    job_(launch, sm);
    lock.lock();
    if (++jobs_done_ % sms_ == 0) changed_.notify_all();
  }
}

void CpuThreads::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

}  // namespace everkernel::detail
