// Tells when nothing has moved for too long.
#pragma once

#include <device/protocol/atomics.hpp>
#include <device/protocol/layout.hpp>

namespace everkernel::detail {

/// How long a progress count has stood still. A long gap between looks, as when descheduled, counts only a little.
class Stillness {
 public:
  EVERKERNEL_PORTABLE std::uint64_t look(std::uint64_t progress, std::uint64_t now, std::uint64_t longest_gap) {
    const std::uint64_t gap = now - looked_at_;
    still_for_ = progress != progress_ ? 0 : still_for_ + (gap < longest_gap ? gap : longest_gap);
    progress_ = progress;
    looked_at_ = now;
    return still_for_;
  }

 private:
  std::uint64_t progress_ = ~std::uint64_t{0};
  std::uint64_t looked_at_ = 0;
  std::uint64_t still_for_ = 0;
};

EVERKERNEL_PORTABLE void abort_launch(const Launch& launch) {
  store_relaxed(launch.device->control.health.aborted, std::uint64_t{1});
}

EVERKERNEL_PORTABLE bool is_aborted(const Launch& launch) {
  return load_relaxed(launch.device->control.health.aborted) != 0;
}

/// Each SM has one, and asks it about once a millisecond while it waits.
class Watchdog {
 public:
  /// Whether to give up. The first to reach the deadline aborts the launch for all.
  EVERKERNEL_PORTABLE bool expired(const Launch& launch, std::uint64_t now) {
    constexpr std::uint64_t kLongestGapNs = 4'000'000;
    const std::uint64_t progress = load_relaxed(launch.device->control.health.progress);
    if (stillness_.look(progress, now, kLongestGapNs) > launch.deadline_ns) abort_launch(launch);
    return is_aborted(launch);
  }

 private:
  Stillness stillness_;
};

}  // namespace everkernel::detail
