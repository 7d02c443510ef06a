// How a Queue notices that a launch has gone wrong, and comes back from it.
#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "runtime/executor/diagnosis.hpp"
#include "runtime/executor/queue.hpp"

namespace everkernel::detail {
namespace {

// Looking at the kernel's health takes driver calls, so it waits until no command has completed for this long.
constexpr std::uint64_t kQuietNs = 50'000'000;

std::string text_of(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& thrown) {
    return thrown.what();
  }
}

}  // namespace

bool Queue::has_ended(std::uint64_t number) {
  if (number <= failed_up_to_) return true;
  const std::uint64_t done = completed();
  if (number <= done) return true;

  const std::uint64_t now = now_ns();
  if (seen_completed_.load(std::memory_order_relaxed) != done) {
    seen_completed_.store(done, std::memory_order_relaxed);
    quiet_since_.store(now, std::memory_order_relaxed);
  } else if (now > quiet_since_.load(std::memory_order_relaxed) + kQuietNs) {
    // A thread that holds the mutex for long is waiting too, and examines for all.
    if (const std::unique_lock lock(mutex_, std::try_to_lock); lock) examine();
  }
  return number <= failed_up_to_;
}

void Queue::throw_if_failed(std::uint64_t number) {
  if (number > failed_up_to_) return;
  const std::lock_guard lock(failures_mutex_);
  const auto failure = std::ranges::lower_bound(failures_, number, {}, &Failure::last);
  if (failure == failures_.end() || number < failure->first) return;
  failure->thrown = true;
  std::rethrow_exception(failure->error);
}

void Queue::throw_unseen_failure() {
  const std::lock_guard lock(failures_mutex_);
  std::exception_ptr earliest;
  for (Failure& failure : failures_) {
    const bool unseen = !std::exchange(failure.thrown, true) && failure.first <= failure.last;
    if (unseen && !earliest) earliest = failure.error;
  }
  if (earliest) std::rethrow_exception(earliest);
}

bool Queue::await_idle(std::uint64_t limit_ns, Backoff waiting) {
  for (const std::uint64_t began = now_ns(); !executor_.idle(); waiting.pause()) {
    if (now_ns() - began > limit_ns) return false;
  }
  return true;
}

std::uint64_t Queue::longest_wait_to_start_ns() const {
  // Another Runtime may stay for a second, and longer by what it has queued.
  return std::max<std::uint64_t>(6 * launch_.deadline_ns, 3'000'000'000);
}

std::exception_ptr Queue::could_not_start() const {
  return std::make_exception_ptr(Timeout(fmt::format(
      "The kernel could not start for {:g} s, because other work holds the device: another Runtime that does not park, "
      "or a kernel that does not end. To wait longer, raise RuntimeOptions::deadline.",
      static_cast<double>(longest_wait_to_start_ns()) / 1e9)));
}

void Queue::raise(std::uint64_t& flag) {
  const std::uint64_t yes = 1;
  executor_.copy_live(&flag, &yes, 1);
}

void Queue::examine() try {
  if (failed_ || completed() == tail_) return;
  Health& live = launch_.device->control.health;
  const auto look = [&](std::size_t bytes) {
    executor_.copy_live(reinterpret_cast<std::uint64_t*>(health_.get()), reinterpret_cast<std::uint64_t*>(&live),
                        bytes / sizeof(std::uint64_t));
  };
  const bool ended = executor_.idle();
  look(offsetof(Health, compute));
  const std::uint64_t now = now_ns();
  quiet_since_.store(now, std::memory_order_relaxed);

  if (health_->aborted == 0) {
    if (ended && completed() != tail_) {
      return fail(std::make_exception_ptr(
          DeviceError("The kernel ended before its commands had completed. A task must not make its threads exit.")));
    }
    // How long the caller's stream takes is the caller's affair.
    const bool resident = health_->resident != 0;
    const bool awaits_stream = !resident && !closing_ && completed() < last_after_stream_;
    const std::uint64_t mark = awaits_stream ? now : 2 * health_->progress + health_->resident;
    // The kernel's own deadline comes first. This one is for when every SM is inside a task's body.
    const std::uint64_t limit_ns = resident ? launch_.deadline_ns + 2 * kQuietNs : longest_wait_to_start_ns();
    if (ended || stillness_.look(mark, now, 4 * kQuietNs) <= limit_ns) return;
    raise(live.aborted);
    if (!resident) return fail(could_not_start());
  }
  const bool has_left = await_idle(kQuietNs);
  look(sizeof(Health));
  const auto name = [&](std::uint32_t command, std::uint32_t task) {
    const SharedTaskNames& names = names_[command % kQueueSlots];
    return names ? (*names)[task] : "a task";
  };
  fail(diagnose(*health_, launch_, name, executor_.take_exception(), has_left));
} catch (const DeviceError& error) {
  lose_device(error);
}

void Queue::lose_device(const DeviceError& error) {
  const std::uint64_t oldest = std::min<std::uint64_t>(completed() + 1, tail_);
  lost_ = diagnose_loss(error.what(), static_cast<std::uint32_t>(oldest), *names_[oldest % kQueueSlots],
                        std::span(launch_.host->inside).first(launch_.sms));
  fail(lost_);
}

void Queue::fail(std::exception_ptr error) {
  const std::lock_guard lock(failures_mutex_);
  failures_.push_back({std::max<std::uint64_t>(completed(), failed_up_to_) + 1, tail_, std::move(error)});
  failed_up_to_ = tail_.load();
  failed_ = true;
}

void Queue::recover() {
  if (!failed_) return;
  if (lost_) std::rethrow_exception(lost_);
  if (!await_idle(closing_ ? std::min(launch_.deadline_ns, kClosingNs) : launch_.deadline_ns)) {
    throw Timeout("The kernel is still running, or waiting to, and nothing else can run until it ends. Its failure: " +
                  text_of(failures_.back().error));
  }
  // A tile that threw after the failure was explained must not explain the next one.
  executor_.take_exception();
  reset();
  ++generation_;
  stillness_ = {};
  failed_ = false;
}

}  // namespace everkernel::detail
