// In a kernel without streaming types, a block task leads straight on to the next one of its round. The warps do not
// return to their jobs in between: one signals, one waits, and the clerk's fetches one more.
#pragma once

#include <device/compute.cuh>

namespace everkernel::detail {

/// Whether the block task that has this number does. A round's last is left out, so that the relay gets a turn.
template <class Variants>
__device__ __forceinline__ bool is_chained(std::uint32_t number) {
  if constexpr (!kChains || has_streaming_types<Variants>()) return false;
  const BlockState& state = block_state();
  // All reads go out together.
  const std::uint32_t flags = state.work[number % kWorkSlots].instruction.flags;
  const std::uint32_t next_flags = state.work[(number + 1) % kWorkSlots].instruction.flags;
  const bool has_next = state.fetched.acquire() - number - 2 < kWorkSlots - 1;
  constexpr std::uint32_t kLast = Instruction::kEndsRound | Instruction::kSolo;
  return has_next & (((flags & kLast) | (next_flags & (kLast | Instruction::kWholeBlock))) == Instruction::kWholeBlock);
}

/// All threads call it for the next task. Returns false if the launch is aborted first.
__device__ __forceinline__ bool await_chained(const Launch& launch, std::uint32_t number) {
  BlockState& state = block_state();
  const std::uint32_t warp = thread_anew() / 32;
  bool may_run = true;
  if (warp == 0) {
    may_run = !has_aborted() && await_dependencies(launch, state.work[number % kWorkSlots],
                                                   [&](auto done) { return poll_for_clerk(launch, done); });
  } else if (warp == kLoaderWarp) {
    if (lane() == 0) state.block_request.store(number + 1);
  } else if (warp == kClerkWarp) {
    if (state.fetched.acquire() == number + 1) {
      Work& work = state.work[(number + 1) % kWorkSlots];
      state.clerk.next_of_round(launch, state.clerk_command, work);
      if (lane() == 0) work.number = number + 1, state.fetched.release(number + 2);
    }
    report_running(launch, state.work[number % kWorkSlots]);
  }
  const bool announces = is_announced(state.work[number % kWorkSlots]);
  if (!__syncthreads_and(may_run)) return false;
  if (thread_anew() == kSignallingThread) trace_run_begins();
  if (announces) {
    if (thread_anew() == kSignallingThread) announce(launch, state.work[number % kWorkSlots], Stall::running);
    __syncthreads();  // The task may fault at once.
  }
  return true;
}

}  // namespace everkernel::detail
