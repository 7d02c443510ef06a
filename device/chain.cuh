// In a kernel without streaming types, a block task leads straight on to the next one of its round. The warps do not
// return to their jobs in between: the signalling warp waits, while the clerk's fetches one more.
#pragma once

#include <device/compute.cuh>

namespace everkernel::detail {

/// Whether the block task that has this number does. A round's last is left out, so that the relay gets a turn.
template <class Variants>
__device__ __forceinline__ bool is_chained(std::uint32_t number) {
  if constexpr (!kChains || has_streaming_types<Variants>()) return false;
  const BlockState& state = block_state();
  return !state.work[number % kWorkSlots].instruction.has(Instruction::kEndsRound | Instruction::kSolo) &&
         is_block_task(number + 1, state.fetched.acquire()) &&
         !state.work[(number + 1) % kWorkSlots].instruction.has(Instruction::kEndsRound);
}

/// All threads call it for the next task. Returns false if the launch is aborted first.
__device__ __forceinline__ bool await_chained(const Launch& launch, std::uint32_t number) {
  BlockState& state = block_state();
  const std::uint32_t warp = from_first_lane(thread_anew() / 32);
  bool may_run = true;
  if (warp == kSignallingThread / 32) {
    __syncwarp();
    may_run = await_work(launch, number, [&] {
      if (lane() == 0) keep_deadline(launch);
    });
    if (lane() == 0) {
      state.block_request.store(number + 1);
      trace_run_begins();
      if (may_run) announce(launch, state.work[number % kWorkSlots], Stall::running);
    }
  } else if (warp == kClerkWarp) {
    if (state.fetched.acquire() == number + 1) {
      Work& work = state.work[(number + 1) % kWorkSlots];
      state.clerk.next_of_round(launch, state.clerk_command, work);
      if (lane() == 0) work.number = number + 1, state.fetched.release(number + 2);
    }
    report_running(launch, state.work[number % kWorkSlots]);
  }
  return __syncthreads_and(may_run);
}

}  // namespace everkernel::detail
