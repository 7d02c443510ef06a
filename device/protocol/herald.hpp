// The herald: sees each round end, decides what runs next, and tells the host when a command has completed.
#pragma once

#include <device/protocol/route.hpp>
#include <device/protocol/slot.hpp>
#include <device/protocol/waits.hpp>

namespace everkernel::detail {

class Herald {
 public:
  Herald() = default;

  EVERKERNEL_PORTABLE explicit Herald(const Launch& launch) : done_(Cursor::from(launch.device->control.cursor)) {}

  /// Polls once for a command, and for the end of a round while it `has_time`. `command` is a place to hold one, the
  /// same at each call.
  template <class Predicate>
  EVERKERNEL_PORTABLE void step(const Launch& launch, Mailbox& mailbox, Command& command, Predicate has_time) {
    Control& control = launch.device->control;
    const std::uint32_t number = done_.command + 1;
    if (runs_left_ == 0) {
      if (read_relayed(launch, &mailbox, number, command) != Found::whole) return;
      runs_left_ = command.runs;
#ifdef EVERKERNEL_DYNAMIC
      route_.begin_run(launch, command, true);
#endif
    }
    const bool solo = command.is_solo();
    // The host hears of it before all else, unless the command tells it itself.
    const bool tells = is_last_round() && (command.flags & Instruction::kCompletes) == 0 && lane() == 0;
    while (!all_lanes(solo ? reached(load_acquire<kBlock>(mailbox.ended), number)
                           : reached(load_acquire(control.arrived), (done_.rounds + 1) * launch.sms))) {
      if (!has_time()) return;
    }
    if (tells) tell_host(launch, mailbox, number);

    ++done_.rounds;
#ifdef EVERKERNEL_DYNAMIC
    if (!route_.is_last()) return decide_branch(launch, command);
#endif
    if (runs_left_ != kEndlessRuns) --runs_left_;
    const bool asks = command.until != nullptr && runs_left_ > 0;
    if (asks && from_first_lane(is_to_stop(control, command.until, command.runs)) != 0) runs_left_ = 0;
    if (runs_left_ == 0) done_.command = number;
#ifdef EVERKERNEL_DYNAMIC
    if (runs_left_ > 0) route_.begin_run(launch, command, false);
#endif
    if (lane() != 0) return;

    if (runs_left_ == 0) {
      if (asks) tell_host(launch, mailbox, number);
      store_relaxed<kBlock>(mailbox.completed, number);
      store_relaxed(control.cursor, done_.word());
    }
    give_verdict(control, asks, runs_left_ > 0);
    if (solo) add_release(control.arrived, launch.sms);
  }

  /// Whether it has dealt with the first `rounds` rounds.
  EVERKERNEL_PORTABLE bool has_seen(std::uint32_t rounds) const { return reached(done_.rounds, rounds); }
  EVERKERNEL_PORTABLE std::uint32_t rounds_seen() const { return done_.rounds; }
  EVERKERNEL_PORTABLE bool has_command() const { return runs_left_ != 0; }
#ifdef EVERKERNEL_DYNAMIC
  EVERKERNEL_PORTABLE Route& route() { return route_; }
#endif

 private:
  /// Whether the command ends with this round whatever its words say.
  [[nodiscard]] EVERKERNEL_PORTABLE bool is_last_round() const {
#ifdef EVERKERNEL_DYNAMIC
    if (!route_.is_last()) return false;
#endif
    return runs_left_ == 1;
  }

  /// Not zero if `word` is not, or if the host is closing and `runs` sets no limit.
  EVERKERNEL_PORTABLE static std::uint32_t is_to_stop(const Control& control, const std::uint32_t* const& word,
                                                      const std::uint32_t& runs) {
    // This load overlaps the word's.
    const auto closing = static_cast<std::uint32_t>(load_relaxed(control.health.closing));
    return load_acquire<kSystem>(*word) | (runs == kEndlessRuns ? closing : 0);
  }

  /// Only a verdict that the SMs wait for needs a release: what they run next may write the word.
  EVERKERNEL_PORTABLE void give_verdict(Control& control, bool is_awaited, bool yes) const {
    const std::uint32_t verdict = done_.rounds * 2 + (yes ? 1 : 0);
    if (is_awaited) {
      store_release(control.verdict, verdict);
    } else {
      store_relaxed(control.verdict, verdict);
    }
  }

#ifdef EVERKERNEL_DYNAMIC
  EVERKERNEL_PORTABLE void decide_branch(const Launch& launch, const Command& command) {
    Control& control = launch.device->control;
    const Branch& branch = route_.branch();
    const bool asks = route_.asks();
    const bool enters =
        !asks || (from_first_lane(is_to_stop(control, branch.word, branch.runs)) == 0) == branch.ends_loop();
    if (lane() == 0) give_verdict(control, asks, enters);
    route_.advance(launch, command, enters);
  }
#endif

  Cursor done_{};
  std::uint32_t runs_left_ = 0;
#ifdef EVERKERNEL_DYNAMIC
  Route route_;
#endif
};

}  // namespace everkernel::detail
