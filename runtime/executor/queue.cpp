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

}  // namespace

Queue::Queue(Executor& executor, std::recursive_mutex& mutex, const RuntimeOptions& options, std::uint32_t origin,
             const TraceMemory& trace)
    : executor_(executor), mutex_(mutex), launch_(first_launch(executor.info(), options, origin)), tail_(origin) {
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

}  // namespace everkernel::detail
