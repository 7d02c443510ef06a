// The relay: the one reader of the host's queue. It republishes commands in device memory, and decides when to park.
#pragma once

#include <device/protocol/slot.hpp>

namespace everkernel::detail {

class Relay {
 public:
  Relay() = default;

  EVERKERNEL_PORTABLE Relay(const Launch& launch, std::uint64_t now)
      : began_(now), busy_at_(now), relayed_(launch.device->control.completed) {
    store_relaxed(launch.device->control.health.resident, std::uint64_t{1});
  }

  /// Polls once. `command` is a place to hold one.
  EVERKERNEL_PORTABLE void step(const Launch& launch, Command& command, std::uint64_t now) {
    Control& control = launch.device->control;
    if (leaving_ && reached(relayed_, last_)) {
      if (lane() == 0 && load_relaxed(control.completed) == relayed_) {
        store_relaxed(control.health.resident, std::uint64_t{0});
        store_relaxed(control.leave, launch.number);
      }
      return;
    }
    // With a command in hand beyond the one that runs, the bus can rest.
    if (caught_up_ && unfinished_ > 1) {
      unfinished_ = relayed_ - from_first_lane(load_relaxed(control.completed));
      return;
    }

    // These loads overlap the poll's round trip.
    const std::uint32_t completed = load_relaxed(control.completed);
    const std::uint32_t park = load_relaxed<kSystem>(launch.host->park);
    const bool stamped = !pass_on(launch, command);
    unfinished_ = relayed_ - from_first_lane(completed);

    if (unfinished_ > 0) busy_at_ = now;
    // Waiting for the host is no reason to time out.
    if (unfinished_ == 0 && lane() == 0) add_relaxed(control.health.progress, std::uint64_t{1});

    const bool due = now - busy_at_ > launch.idle_ns || now - began_ > launch.longest_stay_ns;
    if (!leaving_ && from_first_lane(stamped || due || reached(park, launch.number))) {
      leaving_ = true;
      if (lane() == 0) last_ = store_then_load(launch.host->leaving, launch.number, launch.host->tail);
      last_ = from_first_lane(last_);
    }
    if (stamped) last_ = relayed_;
  }

 private:
  /// Republishes the next command if it is there. Returns false if it is meant for a later launch.
  EVERKERNEL_PORTABLE bool pass_on(const Launch& launch, Command& command) {
    const std::uint32_t number = relayed_ + 1;
    const Slot& from = launch.host->slots[number % kQueueSlots];
    caught_up_ = !read_head<kSystem>(from, number, command);
    if (caught_up_) return true;
    if (!reached(launch.number, command.launch)) return false;

    Slot& to = launch.device->slots[number % kQueueSlots];
    copy_together<8>(to.body, from.body, command.body_bytes);
    write_head<kDevice>(to, number, command);
    relayed_ = number;
    return true;
  }

  std::uint64_t began_ = 0;
  std::uint64_t busy_at_ = 0;
  std::uint32_t relayed_ = 0;
  std::uint32_t unfinished_ = 0;
  std::uint32_t last_ = 0;  // Once leaving, the last command that this launch must run.
  bool caught_up_ = false;
  bool leaving_ = false;
};

}  // namespace everkernel::detail
