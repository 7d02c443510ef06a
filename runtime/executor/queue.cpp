#include "runtime/executor/queue.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "device/protocol/slot.hpp"

namespace everkernel::detail {
namespace {

using namespace std::chrono_literals;

constexpr auto kNever = std::chrono::microseconds::max();

std::uint64_t to_ns(const char* name, std::chrono::microseconds time) {
  if (time < 0us) throw InvalidArgument(fmt::format("RuntimeOptions::{} must not be negative.", name));
  return static_cast<std::uint64_t>(std::min(time, kNever / 4000).count()) * 1000;
}

Launch first_launch(const DeviceInfo& device, const RuntimeOptions& options, std::uint32_t origin) {
  const bool gpu = device.kind == Device::gpu;
  if (options.deadline && *options.deadline < 1ms)
    throw InvalidArgument("RuntimeOptions::deadline must be 1 ms or more.");
  // A display's watchdog ends a kernel after 2 s, and the screen may stand still until then.
  const std::chrono::microseconds longest_stay = !gpu ? kNever : device.display_watchdog ? 50ms : 1s;
  return {.number = origin,
          .sms = static_cast<std::uint32_t>(device.sms),
          .idle_ns = to_ns("idle_time", options.idle_time.value_or(gpu ? 1ms : 100ms)),
          .longest_stay_ns = to_ns("longest_stay", options.longest_stay.value_or(longest_stay)),
          .deadline_ns = to_ns("deadline", options.deadline.value_or(gpu ? 10s : 600s))};
}

// Looking at the kernel's health takes driver calls, so it waits until no command has completed for this long.
constexpr std::uint64_t kQuietNs = 50'000'000;

}  // namespace

Queue::Queue(Executor& executor, std::recursive_mutex& mutex, const RuntimeOptions& options, std::uint32_t origin,
             const TraceMemory& trace, ViewNamer name_view)
    : executor_(executor),
      mutex_(mutex),
      name_view_(std::move(name_view)),
      launch_(first_launch(executor.info(), options, origin)),
      tail_(origin) {
  launch_.trace = trace;
  host_memory_ = executor.allocate(sizeof(HostQueue), Memory::host);
  try {
    device_memory_ = executor.allocate(sizeof(DeviceQueue), Memory::device);
  } catch (const Error&) {
    executor.free(host_memory_);
    throw;
  }
  launch_.host = static_cast<HostQueue*>(host_memory_.address);
  launch_.device = static_cast<DeviceQueue*>(device_memory_.address);
  // Heads are compared by signed difference, so a zeroed one could seem to be later than `origin`.
  for (int slot = 0; origin != 0 && slot < kQueueSlots; ++slot) {
    write_head<kSystem>(launch_.host->slots[slot].head, origin, {});
    executor.copy(launch_.device->slots[slot].head, launch_.host->slots[slot].head, sizeof(Head));
  }
  reset();
}

Queue::~Queue() {
  executor_.free(device_memory_);
  executor_.free(host_memory_);
}

void Queue::reset() {
  const auto last = static_cast<std::uint32_t>(tail_);
  const auto control = std::make_unique<Control>();
  control->cursor = Cursor{last, last}.word();
  control->arrived = last * launch_.sms;
  control->verdict = last * 2;
  control->leave = launch_.number;
  executor_.copy(&launch_.device->control, control.get(), sizeof(Control));

  HostQueue& host = *launch_.host;
  host.tail = last;
  host.park = host.leaving = launch_.number;
  store_release<kSystem>(host.completed, last);
}

void Queue::set_blocks(int blocks) {
  if (blocks == this->blocks()) return;
  launch_.sms = static_cast<std::uint32_t>(blocks);
  reset();
}

std::uint64_t Queue::completed() const {
  const std::uint32_t low = load_acquire<kSystem>(launch_.host->completed);
  const std::uint64_t tail = tail_;
  return tail - static_cast<std::uint32_t>(tail - low);
}

Backoff Queue::backoff() const { return executor_.info().kind == Device::gpu ? Backoff::eager() : Backoff::polite(); }

Byte* Queue::reserve() {
  if (tail_ >= kQueueSlots) wait(tail_ + 1 - kQueueSlots);
  recover();
  return launch_.host->slots[(tail_ + 1) % kQueueSlots].body;
}

std::uint64_t Queue::submit(Command command, SharedTaskNames names, const std::optional<Stream>& after) {
  if (after) executor_.run_after(*after);
  const bool new_launch = std::exchange(stream_waits_, false) || after.has_value();
  // An earlier launch that stops at this stamp loses nothing, since the one named is already on its way.
  command.launch = launch_.number + (new_launch ? 1 : 0);
  command.settled = completed() == tail_ ? 1 : 0;
  if (command.settled != 0) quiet_since_.store(now_ns(), std::memory_order_relaxed);
  // No earlier completion can then overwrite this one.
  if (command.settled != 0 && command.is_solo()) command.flags |= Instruction::kCompletes;

  const std::uint64_t number = ++tail_;
  HostQueue& host = *launch_.host;
  write_head<kSystem>(host.slots[number % kQueueSlots].head, static_cast<std::uint32_t>(number), command);
  names_[number % kQueueSlots] = std::move(names);
  if (after) last_after_stream_ = number;
  const std::uint32_t leaving = store_then_load(host.tail, static_cast<std::uint32_t>(number), host.leaving);
  if (new_launch || leaving == launch_.number) launch();
  return number;
}

void Queue::launch() {
  // `park` is compared by signed difference, so it must keep up: 2^31 launches behind, it would seem to be ahead.
  store_relaxed<kSystem>(launch_.host->park, launch_.number);
  ++launch_.number;
  ++launches_;
  try {
    executor_.launch(launch_);
  } catch (const Error&) {
    store_relaxed<kSystem>(launch_.host->park, launch_.number);
    try {
      executor_.idle();
    } catch (const DeviceError& earlier_fault) {
      return lose_device(earlier_fault);
    }
    fail(std::current_exception());
  }
}

void Queue::wait(std::uint64_t number) {
  for (Backoff waiting = backoff(); !has_ended(number);) waiting.pause();
}

void Queue::drain() {
  wait(tail_);
  recover();
}

void Queue::park() {
  store_relaxed<kSystem>(launch_.host->park, launch_.number);
  drain();
  // The last launch may have found its commands run by the one before, and still be waiting for its turn.
  if (!await_idle(longest_wait_to_start_ns(), backoff())) std::rethrow_exception(could_not_start());
}

void Queue::close() {
  // This throws if the driver has shut down, as it may have at exit, and taken the pinned memory along.
  executor_.idle();
  closing_ = true;
  const std::uint64_t began = now_ns();
  for (Backoff waiting = backoff(); !has_ended(tail_) && now_ns() - began < kClosingNs;) waiting.pause();
  if (!has_ended(tail_)) raise(launch_.device->control.health.closing);
  park();
}

void Queue::run_before(Stream stream) {
  executor_.run_before(stream);
  stream_waits_ = true;
  store_relaxed<kSystem>(launch_.host->park, launch_.number);
}

// How it notices that a launch has gone wrong, and comes back from it.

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

std::exception_ptr Queue::lasting_failure() {
  const std::lock_guard lock(failures_mutex_);
  return lasting_failure_;
}

void Queue::set_lasting_failure(std::exception_ptr error) {
  const std::lock_guard lock(failures_mutex_);
  lasting_failure_ = std::move(error);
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
  fail(diagnose(*health_, launch_, name, name_view_, executor_.take_exception(), has_left));
} catch (const DeviceError& error) {
  lose_device(error);
}

void Queue::lose_device(const DeviceError& error) {
  const std::uint64_t oldest = std::min<std::uint64_t>(completed() + 1, tail_);
  lost_ = diagnose_loss(error.what(), static_cast<std::uint32_t>(oldest), *names_[oldest % kQueueSlots],
                        std::span(launch_.host->inside).first(launch_.sms));
  set_lasting_failure(lost_);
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
    set_lasting_failure(std::make_exception_ptr(
        Timeout("The kernel is still running, or waiting to, and nothing else can run until it ends. Its failure: " +
                error_text(failures_.back().error))));
    std::rethrow_exception(lasting_failure());
  }
  set_lasting_failure(nullptr);
  // A tile that threw after the failure was explained must not explain the next one.
  executor_.take_exception();
  reset();
  ++generation_;
  stillness_ = {};
  failed_ = false;
}

}  // namespace everkernel::detail
