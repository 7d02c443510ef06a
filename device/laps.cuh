// A loop of one block task goes round within that task, without the clerks and the herald. A lap is such an iteration.
//
// After its tiles, each SM reads the loop's word, and then meets the others. If all have read zero, so has the one that
// wrote the word last, and they go on. Else the round ends as any other, and the herald decides.
#pragma once

#include <device/compute.cuh>

namespace everkernel::detail {

#ifdef EVERKERNEL_DYNAMIC

/// One thread of each SM makes one for each meeting. Control::laps counts their arrivals, above four bits. Those take
/// turns to say that an SM has not read zero, since a quick SM may be a lap ahead of the slowest reader.
class LapMeeting {
 public:
  __device__ LapMeeting(const Launch& launch, const Work& work, const Branch& branch)
      : word_(launch.device->control.laps) {
    const bool is_first = blockIdx.x == 0;
    const bool reads = is_first | (work.instruction.tile < work.instruction.tiles);
    // The other SMs read a word that is near, and pay no heed to it.
    const std::uint32_t* stop_word = reads ? branch.word : &launch.device->control.leave;
    const std::uint64_t before = load_relaxed(word_);
    const auto closing = static_cast<std::uint32_t>(load_relaxed(launch.device->control.health.closing));
    const std::uint32_t stops = load_relaxed<kSystem>(*stop_word);
    // It releases the tiles' stores while those loads are under way.
    asm volatile("fence.acq_rel.gpu;" ::: "memory");
    // ptxas would wait for them above the fence, if their first use needed nothing from below it. This is zero.
    const std::uint32_t later = block_state().leaving.acquire();
    seen_ = before | later;

    lap_ = seen_ / kLap;
    if ((reads && (stops | later) != 0) || (branch.runs == kEndlessRuns && (closing | later) != 0)) {
      asm volatile("red.relaxed.gpu.global.or.b64 [%0], %1;" ::"l"(&word_), "l"(bit_of(lap_)) : "memory");
    }
    // The first SM also clears the bit that nobody needs now.
    add_relaxed(word_, arrivals_of(launch, blockIdx.x) * kArrival - (is_first ? seen_ & bit_of(lap_ + 2) : 0));
  }

  /// Polls once.
  __device__ bool all_have_come() {
    seen_ = load_acquire(word_);
    return seen_ / kLap != lap_;
  }

  __device__ bool all_go_on() const { return (seen_ & bit_of(lap_)) == 0; }

 private:
  static constexpr std::uint64_t kArrival = 16;
  static constexpr std::uint64_t kLap = kMaxSms * kArrival;

  static __device__ std::uint64_t bit_of(std::uint64_t lap) { return 1U << lap % 4; }

  std::uint64_t& word_;
  std::uint64_t seen_;
  std::uint64_t lap_;
};

/// Returns whether there is one. A trace wants a round for each iteration.
__device__ __forceinline__ bool begin_lap(const Launch& launch, Work& work) {
  BlockState& state = block_state();
  // The clerk has stayed at this branch, since it awaits the verdict.
  const Branch branch = state.clerk.route().branch();
  const std::uint32_t next = work.instruction.iteration + 1;
  if ((next == branch.runs) | (state.aborted.acquire() != 0) | (launch.trace.capacity > 0)) return false;

  LapMeeting meeting(launch, work, branch);
  const auto all_have_come = [&] { return poll_for_clerk(launch, [&] { return meeting.all_have_come(); }); };
  if (!spin_until(all_have_come, Stall::round) || !meeting.all_go_on()) return false;

  work.instruction.iteration = next;
  state.clerk.route().skip_to(next);
  state.herald.route().skip_to(next);
  if (faces_host(launch)) note_progress(launch);
  return true;
}

__device__ __forceinline__ bool may_lap(std::uint32_t number) {
  return block_state().work[number % kWorkSlots].instruction.has(Instruction::kLaps);
}

/// All threads call it, after the barrier that ends such a task. Returns whether they are to run that again.
__device__ __forceinline__ bool takes_lap(const Launch& launch, std::uint32_t number) {
  return __syncthreads_or(thread_anew() == kSignallingThread &&
                          begin_lap(launch, block_state().work[number % kWorkSlots]));
}

#else

__device__ __forceinline__ bool may_lap(std::uint32_t) { return false; }
__device__ __forceinline__ bool takes_lap(const Launch&, std::uint32_t) { return false; }

#endif

}  // namespace everkernel::detail
