// What an SM waits for before an instruction, and what it signals after.
#pragma once

#include <device/protocol/atomics.hpp>
#include <device/protocol/clock.hpp>
#include <device/protocol/lanes.hpp>

namespace everkernel::detail {

/// Some counters, and perhaps the end of the previous round. Each lane polls its own.
class Waits {
 public:
  EVERKERNEL_PORTABLE static Waits to_run(const Launch& launch, const Work& work) {
    const Instruction& instruction = work.instruction;
    return {launch, work, instruction.wait, instruction.waits, instruction.has(Instruction::kAfterRound)};
  }

  EVERKERNEL_PORTABLE static Waits to_load(const Launch& launch, const Work& work) {
    const Instruction& instruction = work.instruction;
    return {launch, work, instruction.load_wait, instruction.load_waits,
            instruction.has(Instruction::kLoadsAfterRound)};
  }

  /// Polls once. When it returns true, all that was waited for has been acquired.
  EVERKERNEL_PORTABLE bool met() {
    bool all = true;
    for (int i = 0; i < kEach; ++i) {
      if (word_[i] != nullptr && reached(load_acquire(*word_[i]), target_[i])) word_[i] = nullptr;
      all = all && word_[i] == nullptr;
    }
    return all_lanes(all);
  }

  /// Names one thing that is still awaited.
  EVERKERNEL_PORTABLE Status status(const Work& work) const {
    std::uint32_t open = 0;
    for (int i = 0; i < kEach; ++i) open |= word_[i] != nullptr ? 1U << (lane() + i * kLanes) : 0U;
    open = or_lanes(open);
    int first = 0;
    while (first < kRound && (open >> first & 1) == 0) ++first;
    if (first == kRound) return {work.command, work.instruction.task, 0, Stall::round};
    return {work.command, work.instruction.task, waits_[first].task, Stall::task};
  }

 private:
  static constexpr int kRound = Instruction::kMaxWaits;
  static constexpr int kEach = kRound / kLanes + 1;

  EVERKERNEL_PORTABLE Waits(const Launch& launch, const Work& work, const Wait* waits, int count, bool round)
      : waits_(waits) {
    for (int i = 0; i < kEach; ++i) {
      const int index = lane() + i * kLanes;
      if (index < count) {
        word_[i] = work.counters + std::size_t{waits[index].task} * kCounterStride;
        target_[i] = work.run * waits[index].signals;
      } else if (index == kRound && round) {
        word_[i] = &launch.device->control.arrived;
        target_[i] = work.round * launch.sms;
      }
    }
  }

  const Wait* waits_;
  const std::uint32_t* word_[kEach] = {};
  std::uint32_t target_[kEach] = {};
};

EVERKERNEL_PORTABLE Status status_of(const Work& work, Stall stall) {
  return {work.command, work.instruction.task, 0, stall};
}

EVERKERNEL_PORTABLE void note_progress(const Launch& launch) {
  add_relaxed(launch.device->control.health.progress, std::uint64_t{1});
}

/// One thread calls it when a command has completed.
EVERKERNEL_PORTABLE void tell_host(const Launch& launch, Mailbox& mailbox, std::uint32_t command) {
  store_release<kSystem>(launch.host->completed, command);
  store_relaxed<kBlock>(mailbox.told_at, now_cycles());
  store_relaxed<kBlock>(mailbox.told, command);
}

/// What an instruction tells the other SMs. One thread sends it, when all that ran the instruction are done.
class Signal {
 public:
  EVERKERNEL_PORTABLE explicit Signal(const Work& work)
      : counter_(work.instruction.has(Instruction::kSignals)
                     ? work.counters + std::size_t{work.instruction.task} * kCounterStride
                     : nullptr),
        command_(work.command),
        ends_round_(work.instruction.has(Instruction::kEndsRound)),
        solo_(work.instruction.has(Instruction::kSolo)),
        completes_(work.instruction.has(Instruction::kCompletes)) {}

  EVERKERNEL_PORTABLE void send(const Launch& launch, Mailbox& mailbox) const {
    if (solo_) {
      store_release<kBlock>(mailbox.ended, command_);
      // The herald tells of a later command only after a later signal of this thread's.
      if (completes_) tell_host(launch, mailbox, command_);
    } else {
      if (counter_ != nullptr) add_release(*counter_, 1);
      if (ends_round_) add_release(launch.device->control.arrived, 1);
    }
    note_progress(launch);
  }

 private:
  std::uint32_t* counter_;
  std::uint32_t command_;
  bool ends_round_;
  bool solo_;
  bool completes_;
};

/// The first SM also counts for those that the device lacks, so each meeting of all adds the same power of two.
EVERKERNEL_PORTABLE std::uint64_t arrivals_of(const Launch& launch, std::uint32_t sm) {
  return sm == 0 ? kMaxSms - launch.sms + 1 : 1;
}

/// The way into a grid task: either every SM goes in, or none does. Since each SM comes here only when it has ended all
/// earlier instructions, passing also meets all of the task's dependencies. One thread of each SM uses it.
class Gate {
 public:
  EVERKERNEL_PORTABLE Gate(const Launch& launch, std::uint32_t sm) : word_(launch.device->control.gate) {
    const std::uint64_t mine = 2 * arrivals_of(launch, sm);
    // Its thread is a first lane. If ptxas saw one address for all lanes, it would add code to combine their values.
    seen_ = fetch_add((&word_)[lane()], mine) + mine;
    target_ = round_up(seen_ / 2, kMaxSms) * 2;
  }

  /// Whether all had come at the last look.
  EVERKERNEL_PORTABLE bool is_open() const { return seen_ == target_; }

  /// Polls once.
  EVERKERNEL_PORTABLE bool decided() {
    seen_ = load_acquire(word_);
    return is_decided();
  }

  /// Shuts the gate unless all have come. Returns whether to go in.
  EVERKERNEL_PORTABLE bool settle() {
    while (!is_decided()) {
      const std::uint64_t before = compare_exchange(word_, seen_, seen_ | 1);
      seen_ = before == seen_ ? seen_ | 1 : before;
    }
    // An SM without a tile may have shut a later gate already.
    return seen_ % 2 == 0 || seen_ > target_ + 1;
  }

 private:
  EVERKERNEL_PORTABLE bool is_decided() const { return seen_ >= target_ || seen_ % 2 == 1; }

  std::uint64_t& word_;
  std::uint64_t seen_;
  std::uint64_t target_;
};

}  // namespace everkernel::detail
