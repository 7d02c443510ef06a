// The herald: sees each round end, decides whether its command runs again, and tells the host when it has completed.
#pragma once

#include <device/protocol/slot.hpp>

namespace everkernel::detail {

class Herald {
 public:
  Herald() = default;

  EVERKERNEL_PORTABLE explicit Herald(const Launch& launch)
      : number_(launch.device->control.completed + 1), rounds_(launch.device->control.rounds) {}

  /// Polls once. `command` is a place to hold one, the same at each call.
  EVERKERNEL_PORTABLE void step(const Launch& launch, Command& command) {
    Control& control = launch.device->control;
    if (runs_left_ == 0) {
      if (!read_head<kDevice>(launch.device->slots[number_ % kQueueSlots], number_, command)) return;
      runs_left_ = command.runs;
    }
    if (!all_lanes(reached(load_acquire(control.arrived), (rounds_ + 1) * launch.sms))) return;

    ++rounds_;
    if (runs_left_ != kEndlessRuns) --runs_left_;
    const bool stopped = command.until != nullptr && from_first_lane(load_acquire<kSystem>(*command.until)) != 0;
    if (stopped) runs_left_ = 0;
    if (lane() == 0) {
      if (runs_left_ == 0) {
        store_release<kSystem>(launch.host->completed, number_);
        store_relaxed(control.completed, number_);
      }
      store_relaxed(control.rounds, rounds_);
      store_relaxed(control.verdict, rounds_ * 2 + (runs_left_ > 0 ? 1 : 0));
    }
    if (runs_left_ == 0) ++number_;
  }

  /// Whether it has dealt with the first `rounds` rounds.
  EVERKERNEL_PORTABLE bool has_seen(std::uint32_t rounds) const { return reached(rounds_, rounds); }

 private:
  std::uint32_t number_ = 0;
  std::uint32_t rounds_ = 0;
  std::uint32_t runs_left_ = 0;
};

}  // namespace everkernel::detail
