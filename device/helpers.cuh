// The jobs of the third warpgroup, one to a warp. Each returns when the whole block is needed.
#pragma once

#include <device/contract.cuh>

namespace everkernel::detail {

enum HelperWarp : int { kLoaderWarp = kComputeWarps, kClerkWarp, kRelayWarp, kHeraldWarp };

/// `first` is the number of the first Work since the last block request.
__device__ __forceinline__ bool has_block_request(std::uint32_t first) {
  return all_lanes(block_state().block_request.acquire() != first);
}
__device__ __forceinline__ bool has_aborted() { return all_lanes(block_state().aborted.acquire() != 0); }

/// Tiles are dealt from the first SM on, so the last is the least likely to be kept waiting by its extra jobs.
__device__ __forceinline__ bool faces_host(const Launch& launch) { return blockIdx.x + 1 == launch.sms; }

/// A block task cannot begin while one of these warps is on a trip through memory. So between such tasks they make only
/// the trips that are needed. The JIT leaves that out of a Decoder's own kernels.
#ifdef EVERKERNEL_CHAINS
inline constexpr bool kChains = true;
#else
inline constexpr bool kChains = false;
#endif

/// Whether the Work with this number is a block task that has been fetched, and whose slot is not being filled again.
__device__ __forceinline__ bool is_block_task(std::uint32_t number, std::uint32_t fetched) {
  return fetched - number - 1 < kWorkSlots - 1 &&
         block_state().work[number % kWorkSlots].instruction.has(Instruction::kWholeBlock);
}

__device__ __forceinline__ bool has_waits(const Instruction& instruction) {
  return (instruction.waits | (instruction.flags & (Instruction::kAfterRound | Instruction::kWholeGrid))) != 0;
}

/// If the next Work is a block task, the clerk fetches at most one more, and only while that task waits anyway.
__device__ __forceinline__ bool has_fetched_enough(std::uint32_t next, std::uint32_t fetched) {
  if (!is_block_task(next, fetched)) return false;
  const Instruction& instruction = block_state().work[next % kWorkSlots].instruction;
  return fetched - next > 1 || instruction.has(Instruction::kEndsRound) || !has_waits(instruction);
}

__device__ __forceinline__ bool is_watch_due() {
  constexpr std::uint32_t kWatchCycles = 1 << 20;
  return now_cycles() - block_state().watched_at > kWatchCycles;
}

/// True about twice a millisecond, for one thread at a time.
__device__ __forceinline__ bool is_time_to_watch() {
  if (!is_watch_due()) return false;
  block_state().watched_at = now_cycles();
  return true;
}

/// One thread of the block calls it while it waits: the clerk's first, or another while the clerk is away.
__device__ __forceinline__ void keep_deadline(const Launch& launch) {
  if (is_time_to_watch() && block_state().watchdog.expired(launch, now_ns())) block_state().aborted.release(1);
}

/// For a wait while the clerk is away. Only one poll in several pays for keeping the deadline.
template <class Predicate>
__device__ __forceinline__ bool poll_for_clerk(const Launch& launch, Predicate done) {
  if (poll_up_to(8, done)) return true;
  if (lane() == 0) keep_deadline(launch);
  return false;
}

/// Aborts the launch because a task broke its contract.
__device__ __forceinline__ void raise_fault(const Launch& launch) {
  abort_launch(launch);
  block_state().aborted.release(1);
}

/// Walks the Work ahead of the compute warps, across tasks and commands, up to a task that takes the ring.
template <class Variants>
__device__ __forceinline__ void be_loader(const Launch& launch, std::uint32_t number) {
  BlockState& state = block_state();
  constexpr RingShape kRing = ring_shape<Variants>();
  RingWriter ring(state.ring, kRing);
  bool has_stalled = false;
  // At once, since a Status that waited for the job's end would be spilled.
  const auto report_stall = [&](const Status& status) {
    has_stalled = status.stall != Stall::none;
    if (has_stalled && lane() == 0) store_relaxed(launch.device->control.health.loader[blockIdx.x], status.word());
  };
  std::uint32_t fenced_round = 0;
  bool fenced = false;
  for (;; ++number) {
    if (!warp_spin_until([&] { return state.fetched.acquire() != number; })) break;
    const Work& work = state.work[number % kWorkSlots];
    const Instruction& instruction = work.instruction;
    if (instruction.has(Instruction::kWholeBlock | Instruction::kLeave)) break;

    if (instruction.load_waits > 0 || instruction.has(Instruction::kLoadsAfterRound) || !fenced ||
        fenced_round != work.round) {
      if (instruction.tile < instruction.tiles) {
        Variants::streaming(instruction.variant, [&]<class Type>() {
          call_prefetch<Type>(work, {instruction.tile, instruction.tiles});
        });
      }
      Waits waits = Waits::to_load(launch, work);
      if (!warp_spin_until([&] { return waits.met(); })) {
        report_stall(waits.status(work));
        break;
      }
      __syncwarp();
      fence_bulk_copies();
      fenced = true, fenced_round = work.round;
    }
    trace_load_begins();
    for (TileNumber tile{instruction.tile, instruction.tiles}; tile.index < tile.count;
         tile.index += instruction.stride) {
      Variants::streaming(instruction.variant, [&]<class Type>() { call_load<Type>(work, tile, ring); });
    }
    if (ring.stall() != Stall::none) {
      report_stall(status_of(work, ring.stall()));
      break;
    }
    trace_load_ends(launch, work);
    __syncwarp();
    if (lane() == 0) {
      state.ring_after[number % kWorkSlots] = ring.position().word();
      state.loaded.release(number + 1);
    }
  }
  ring.land_all();
  if (has_stalled && lane() == 0) raise_fault(launch);
}

/// Leaves word of the task that this SM is at, in case it never ends.
__device__ __forceinline__ void report_running(const Launch& launch, const Work& work) {
  if (lane() == 0)
    store_relaxed(launch.device->control.health.compute[blockIdx.x], status_of(work, Stall::running).word());
}

/// Also keeps the deadline for the block.
__device__ __forceinline__ void be_clerk(const Launch& launch, std::uint32_t number) {
  BlockState& state = block_state();
  Clerk clerk = state.clerk;
  const Mailbox* mailbox = faces_host(launch) ? &state.mailbox : nullptr;
  std::uint32_t fetched = state.fetched.acquire();
  std::uint32_t reported = number - 1;
  bool before_block_task = false;
  for (;;) {
    const bool requested = has_block_request(number);
    // The last block task may not have been retired yet.
    const std::uint32_t retired = from_first_lane(state.retired.acquire());
    if (retired != fetched && !reached(reported, retired)) {
      reported = retired;
      report_running(launch, state.work[retired % kWorkSlots]);
    }
    if (lane() == 0) keep_deadline(launch);
    if (requested) break;

    if ((fetched - retired == 1 && before_block_task) || (kChains && has_fetched_enough(number, fetched))) {
      // A poll for the next command would keep that task waiting for this warp.
      for (int look = 0; look < 64 && !has_block_request(number); ++look) {
      }
    } else if (fetched - retired == kWorkSlots || has_aborted()) {
      __nanosleep(100);
    } else {
      // While the SM has no work, nothing else needs this warp before the deadline does.
      constexpr int kIdlePolls = 1024;
      Work& work = state.work[fetched % kWorkSlots];
      if (!clerk.next(launch, mailbox, state.clerk_command, work, fetched == retired ? kIdlePolls : 1)) continue;
      if (lane() == 0) work.number = fetched;
      __syncwarp();
      ++fetched;
      if (lane() == 0) state.fetched.release(fetched);
      const Instruction& instruction = work.instruction;
      before_block_task =
          instruction.has(Instruction::kWholeBlock) && instruction.has(Instruction::kEndsRound | Instruction::kSolo);

      // If the next thing is a block task with nothing to wait for, no deadline needs keeping on the way there.
      const bool waits = has_waits(instruction);
      if (before_block_task && !waits && fetched - retired == 1) {
        if (lane() == 0) state.block_request.store(fetched);
        report_running(launch, work);
        break;
      }
    }
  }
  if (lane() == 0) state.clerk = clerk;
}

__device__ __forceinline__ void be_relay(const Launch& launch, std::uint32_t number) {
  BlockState& state = block_state();
  Relay relay = state.relay;
  while (!has_block_request(number)) {
    if (kChains && number != 0 && relay.puts_poll_off(state.mailbox)) continue;
    if (!has_aborted()) relay.step(launch, state.mailbox, state.relay_command);
  }
  if (lane() == 0) state.relay = relay;
}

__device__ __forceinline__ void be_herald(const Launch& launch, std::uint32_t number) {
  BlockState& state = block_state();
  Herald herald = state.herald;
  // The host must hear of the last command before this warp disappears into a task. And laps go on from its Route.
  const auto may_go = [&] {
    const Work& work = state.work[(state.block_request.acquire() - 1) % kWorkSlots];
    return state.leaving.acquire() != 0 ||
           (herald.has_seen(work.round) && (herald.has_command() || !work.instruction.has(Instruction::kLaps))) ||
           all_lanes(is_aborted(launch));
  };
  // No round ends before this SM has run its part. It comes here from a task of the round that the herald awaits.
  const std::uint32_t last_round = herald.rounds_seen();
  const auto awaits_this_sm = [&](std::uint32_t fetched) {
    if (!herald.has_command()) return false;
    return all_lanes(fetched == number
                         ? herald.has_seen(last_round + 1)
                         : is_block_task(number, fetched) && herald.has_seen(state.work[number % kWorkSlots].round));
  };
  while (!has_block_request(number) || !may_go()) {
    const std::uint32_t fetched = state.fetched.acquire();
    if (kChains && awaits_this_sm(fetched)) continue;
    herald.step(launch, state.mailbox, state.herald_command, [&] {
      return all_lanes((state.block_request.acquire() == number) & (!kChains || state.fetched.acquire() == fetched));
    });
  }
  if (lane() == 0) state.herald = herald;
}

}  // namespace everkernel::detail
