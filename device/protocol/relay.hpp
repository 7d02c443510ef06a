// The relay: the one reader of the host's queue. It republishes commands in device memory, and decides when to park.
#pragma once

#include <device/protocol/clock.hpp>
#include <device/protocol/slot.hpp>

namespace everkernel::detail {

class Relay {
 public:
  Relay() = default;

  /// Also sets the mailbox up.
  EVERKERNEL_PORTABLE Relay(const Launch& launch, Mailbox& mailbox)
      : began_(now_ns()), busy_at_(began_), relayed_(Cursor::from(launch.device->control.cursor).command) {
    for (std::uint64_t& word : mailbox.latest) word = std::uint64_t{relayed_} << 32;
    mailbox.ended = mailbox.told = mailbox.completed = relayed_;
    mailbox.told_at = 0;
    mailbox.leave = launch.number - 1;
    store_relaxed(launch.device->control.health.resident, std::uint64_t{1});
  }

  /// Polls once. `command` is a place to hold one.
  EVERKERNEL_PORTABLE void step(const Launch& launch, Mailbox& mailbox, Command& command) {
    Control& control = launch.device->control;
    const std::uint32_t unfinished = relayed_ - from_first_lane(load_relaxed<kBlock>(mailbox.completed));
    if (leaving_ && reached(relayed_, last_)) {
      if (lane() == 0 && unfinished == 0) {
        store_relaxed(control.health.resident, std::uint64_t{0});
        store_relaxed(control.leave, launch.number);
        store_relaxed<kBlock>(mailbox.leave, launch.number);
      }
      return;
    }
    if (from_first_lane(should_rest(mailbox, unfinished))) return;

    // This load overlaps the poll's round trip.
    const std::uint32_t park = load_relaxed<kSystem>(launch.host->park);
    const bool stamped = !pass_on(launch, mailbox, command);
    const std::uint64_t now = now_ns();
    if (unfinished > 0 || !caught_up_) {
      busy_at_ = now;
    } else if (lane() == 0) {
      add_relaxed(control.health.progress, 1);  // Waiting for the host is no reason to time out.
    }

    const bool due = now - busy_at_ > launch.idle_ns || now - began_ > launch.longest_stay_ns;
    if (!leaving_ && from_first_lane(stamped || due || reached(park, launch.number))) {
      leaving_ = true;
      if (lane() == 0) last_ = store_then_load(launch.host->leaving, launch.number, launch.host->tail);
      last_ = from_first_lane(last_);
    }
    if (stamped) last_ = relayed_;
  }

  /// For the gaps between block tasks, which a poll would lengthen. While a command runs and no other was waiting at
  /// the last poll, it is true but for once in a long while.
  EVERKERNEL_PORTABLE bool puts_poll_off(const Mailbox& mailbox) {
    constexpr std::uint32_t kPauseCycles = 1 << 18;
    if (!caught_up_ && !came_alone_) return false;
    // A slow herald may put an earlier command into `told` after a solo one has told of itself.
    const std::uint32_t told = load_relaxed<kBlock>(mailbox.told), completed = load_relaxed<kBlock>(mailbox.completed);
    if (from_first_lane(relayed_ == told || relayed_ == completed)) return false;
    busy_at_ = now_ns();
    const std::uint32_t now = now_cycles();
    if (from_first_lane(now - relayed_at_) < kPauseCycles) return true;
    relayed_at_ = now;
    came_alone_ = false;
    return false;
  }

 private:
  /// A poll takes this warp, and the bus, for over a microsecond, so there are times when it is better left.
  EVERKERNEL_PORTABLE bool should_rest(const Mailbox& mailbox, std::uint32_t unfinished) const {
    constexpr std::uint32_t kStartCycles = 12000;
    constexpr std::uint32_t kAnswerCycles = 1650;
    // The host may know of completions before the herald, who has yet to read their slots.
    if (unfinished >= kQueueSlots) return true;
    // A command is in hand beyond the one that runs.
    if (!came_alone_) return caught_up_ && unfinished > 1;
    // A command that found the queue empty gets a start, since a block task on this SM would wait for the poll.
    if (load_relaxed<kBlock>(mailbox.told) != relayed_) return now_cycles() - relayed_at_ < kStartCycles;
    // If it has ended already, a poll would reach the host before the host can have answered, and hold up the next.
    // On an H100 that happens below 1400 cycles. The caller's loop is too slow to keep so short a time.
    const std::uint32_t told_at = load_relaxed<kBlock>(mailbox.told_at);
    while (now_cycles() - told_at < kAnswerCycles) {
    }
    return false;
  }

  /// Republishes the next command if it is there. Returns false if it is meant for a later launch.
  EVERKERNEL_PORTABLE bool pass_on(const Launch& launch, Mailbox& mailbox, Command& command) {
    const std::uint32_t number = relayed_ + 1;
    const Slot& from = launch.host->slots[number % kQueueSlots];
    caught_up_ = read_head<kSystem>(from.head, number, command) != Found::whole;
    came_alone_ = !caught_up_ && command.settled != 0;
    if (caught_up_) return true;
    if (!reached(launch.number, command.launch)) return false;

    Slot& to = launch.device->slots[number % kQueueSlots];
    copy_together<kSharesSm ? 4 : 8>(to.body, from.body, command.body_bytes);
    write_head<kBlock>(mailbox.latest, number, command);
    if (command.body_bytes == 0) {
      write_plain_head(to.head, number, command);
    } else {
      write_head<kDevice>(to.head, number, command);
    }
    relayed_ = number;
    relayed_at_ = now_cycles();
    return true;
  }

  std::uint64_t began_ = 0;
  std::uint64_t busy_at_ = 0;
  std::uint32_t relayed_ = 0;
  std::uint32_t relayed_at_ = 0;  // Or when a pause ended.
  std::uint32_t last_ = 0;        // Once leaving, the last command that this launch must run.
  bool came_alone_ = false;
  bool caught_up_ = false;
  bool leaving_ = false;
};

}  // namespace everkernel::detail
