// The clerk, one to an SM: turns commands into that SM's stream of Work, well ahead of its being run.
#pragma once

#include <device/protocol/route.hpp>
#include <device/protocol/slot.hpp>

namespace everkernel::detail {

class Clerk {
 public:
  Clerk() = default;

  EVERKERNEL_PORTABLE Clerk(const Launch& launch, std::uint32_t sm) : sm_(sm) {
    // ptxas drops this load. But before sm_90 it reaches all of Control from the first address that it sees, and any
    // but the first word's would hold two registers through every task.
    load_relaxed(launch.device->control.arrived);
    const Cursor cursor = Cursor::from(load_acquire(launch.device->control.cursor));
    number_ = cursor.command;
    rounds_ = cursor.rounds;
  }

  /// Fills `work` and returns true, or returns false after at most so many `polls`. `command` is a place to hold one,
  /// the same at each call, and `work` stays the same until it is filled. `mailbox` is null except on the SM that faces
  /// the host.
  EVERKERNEL_PORTABLE bool next(const Launch& launch, const Mailbox* mailbox, Command& command, Work& work, int polls) {
    if (left_) return false;
#ifdef EVERKERNEL_DYNAMIC
    if (position_ == list_.count && !route_.is_last()) return cross_branch(launch, command, work, polls);
#endif
    if (position_ == list_.count && !begin_round(launch, mailbox, command, polls)) {
      if (left_ && lane() == 0) work.instruction = {.flags = Instruction::kLeave};
      return left_;
    }

    const Byte* body = body_of(launch);
    if (command.program != nullptr) {
      fetch_instruction(command, body, position_, work);
    } else {
      make_instruction(launch, command, body, work);
    }
    ++position_;
    return true;
  }

  /// The same for a Clerk that all lanes share, and whose last Work did not end a round.
  EVERKERNEL_PORTABLE void next_of_round(const Launch& launch, const Command& command, Work& work) {
    fetch_instruction(command, body_of(launch), position_, work);
    sync_lanes();
    if (lane() == 0) ++position_;
  }

#ifdef EVERKERNEL_DYNAMIC
  EVERKERNEL_PORTABLE Route& route() { return route_; }
#endif

 private:
  [[nodiscard]] EVERKERNEL_PORTABLE const Byte* body_of(const Launch& launch) const {
    return launch.device->slots[number_ % kQueueSlots].body;
  }

  /// Whether the herald has dealt with the last round begun.
  EVERKERNEL_PORTABLE bool await_verdict(const Launch& launch, int polls, std::uint32_t& verdict) const {
    return poll_up_to(polls, [&] {
      verdict = from_first_lane(load_acquire(launch.device->control.verdict));
      return reached(verdict, rounds_ * 2);
    });
  }

  /// Also finds out whether to leave.
  EVERKERNEL_PORTABLE Found await_command(const Launch& launch, const Mailbox* mailbox, Command& command, int polls) {
    Found found = Found::not_yet;
    const auto comes = [&](const Mailbox* from) {
      // This load overlaps the head's.
      const std::uint32_t leave =
          from != nullptr ? load_relaxed<kBlock>(from->leave) : load_relaxed(launch.device->control.leave);
      found = read_relayed(launch, from, number_ + 1, command);
      left_ = all_lanes(leave == launch.number);
      return left_ || found != Found::not_yet;
    };
    mailbox != nullptr ? poll_up_to(polls, [&] { return comes(mailbox); })
                       : poll_up_to(polls, [&] { return comes(nullptr); });
    return left_ ? Found::not_yet : found;
  }

  EVERKERNEL_PORTABLE bool begin_round(const Launch& launch, const Mailbox* mailbox, Command& command, int polls) {
    if (runs_left_ > 0 && command.until != nullptr) {
      std::uint32_t verdict = 0;
      if (!await_verdict(launch, polls, verdict)) return false;
      // A later verdict is a solo command's, which can only have followed this command's last run.
      if (verdict != rounds_ * 2 + 1) runs_left_ = 0;
    }
    settled_ = false;
    const bool is_first_run = runs_left_ == 0;
    if (is_first_run) {
      const Found found = await_command(launch, mailbox, command, polls);
      if (found == Found::not_yet) return false;
      ++number_;
      // Only a solo command can complete without this SM, and so have its slot used again.
      if (mailbox == nullptr && (found == Found::overwritten || command.is_solo())) {
        ++rounds_;
        return false;
      }
      runs_left_ = command.runs;
      settled_ = command.settled != 0;
      list_ = command.program != nullptr ? command.program[sm_] : InstructionList{.count = 1};
      sync_lanes();
    }
#ifdef EVERKERNEL_DYNAMIC
    route_.begin_run(launch, command, is_first_run);
    if (command.branches > 0 && !is_first_run) {
      list_ = command.program[sm_];
      sync_lanes();
    }
#endif
    if (runs_left_ != kEndlessRuns) --runs_left_;
    count_round(command, sm_);
    return true;
  }

  /// `list` is the number of `list_` in the command's Program.
  EVERKERNEL_PORTABLE void count_round(const Command& command, std::uint32_t list) {
    ++rounds_;
    ++list_.runs;
    if (command.program != nullptr && lane() == 0) command.program[list].runs = list_.runs;
    position_ = 0;
  }

#ifdef EVERKERNEL_DYNAMIC
  /// Like `next`, at the end of a segment that is not the last.
  EVERKERNEL_PORTABLE bool cross_branch(const Launch& launch, const Command& command, Work& work, int polls) {
    const std::uint32_t from = route_.segment();
    bool enters = true;
    if (route_.asks()) {
      // Most often a loop goes on, and fetching takes two trips through memory, which the wait hides.
      if (route_.branch().target == from && !has_fetched_ahead_) {
        fetch_instruction(command, body_of(launch), 0, work);
        has_fetched_ahead_ = true;
      }
      // No later verdict can replace this one, since the next round needs this SM too.
      std::uint32_t verdict = 0;
      if (!await_verdict(launch, polls, verdict)) return false;
      enters = verdict % 2 == 1;
    }
    settled_ = route_.asks();  // With the verdict, this SM has acquired the end of the round.
    route_.advance(launch, command, enters);
    const std::uint32_t list = route_.segment() * launch.sms + sm_;
    const bool stays = route_.segment() == from;
    if (!stays) list_ = command.program[list];
    sync_lanes();
    count_round(command, list);

    if (!stays || !has_fetched_ahead_) {
      fetch_instruction(command, body_of(launch), 0, work);
    } else if (lane() == 0) {
      complete(work, work.instruction.flags, true);
    }
    has_fetched_ahead_ = false;
    ++position_;
    return true;
  }
#endif

  EVERKERNEL_PORTABLE void fetch_instruction(const Command& command, const Byte* body, std::uint32_t position,
                                             Work& work) const {
    copy_together(&work.instruction, list_.instructions + position, sizeof(Instruction));
    const Instruction& instruction = work.instruction;
    if (lane() == 0) work.arguments = list_.arguments + instruction.argument_offset;
    sync_lanes();
    // An instruction without arguments only carries waits.
    for (int i = lane(); i < command.changes && instruction.argument_bytes > 0; i += kLanes) {
      const ChangeEntry change = reinterpret_cast<const ChangeEntry*>(body)[i];
      if (change.task != instruction.task) continue;
      work.arguments = body + change.offset;
      work.instruction.tiles = change.tiles;
    }
    sync_lanes();
    if (lane() == 0) complete(work, instruction.flags, instruction.tile < instruction.tiles);
    stage_arguments(work, work.arguments, instruction.argument_bytes);
  }

  EVERKERNEL_PORTABLE void make_instruction(const Launch& launch, const Command& command, const Byte* body,
                                            Work& work) const {
    const Instruction instruction{.variant = command.variant,
                                  .flags = command.flags,
                                  .argument_bytes = command.argument_bytes,
                                  .tile = command.is_solo() ? 0 : sm_,
                                  .stride = launch.sms,
                                  .tiles = command.tiles};
    const Byte* arguments = command.body_bytes > 0 ? body : command.arguments;
    if (lane() == 0) {
      work.instruction = instruction;
      work.arguments = arguments;
      complete(work, instruction.flags, instruction.tile < instruction.tiles);
    }
    stage_arguments(work, arguments, instruction.argument_bytes);
  }

  EVERKERNEL_PORTABLE static void stage_arguments(Work& work, const Byte* arguments, std::uint32_t bytes) {
    if (bytes <= kStagedArgumentBytes) copy_together(work.staged, arguments, bytes);
  }

  EVERKERNEL_PORTABLE void complete(Work& work, std::uint16_t flags, bool has_tiles) const {
    if (settled_) flags &= ~(Instruction::kAfterRound | Instruction::kLoadsAfterRound);
#ifdef EVERKERNEL_DYNAMIC
    // Without a verdict to wait for, the clerk runs ahead of the loop.
    if (!route_.asks()) flags &= ~Instruction::kLaps;
    has_tiles = has_tiles || (flags & Instruction::kLaps) != 0;
#endif
    if (!has_tiles) flags &= ~Instruction::kWholeBlock;
    work.instruction.flags = flags;
    work.counters = list_.counters;
    work.command = number_;
    work.round = rounds_ - 1;
    work.run = list_.runs;
#ifdef EVERKERNEL_DYNAMIC
    work.instruction.iteration = route_.iteration();
#endif
  }

  InstructionList list_{};
  std::uint32_t position_ = 0;
  std::uint32_t sm_ = 0;
  std::uint32_t number_ = 0;  // Of the command in hand.
  std::uint32_t rounds_ = 0;  // Begun.
  std::uint32_t runs_left_ = 0;
  bool settled_ = false;  // The round before this one is known to have ended.
  bool left_ = false;
#ifdef EVERKERNEL_DYNAMIC
  bool has_fetched_ahead_ = false;
  Route route_;
#endif
};

}  // namespace everkernel::detail
