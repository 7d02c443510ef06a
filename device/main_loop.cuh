// The resident kernel. Its warps follow their own jobs, and come together for block and grid tasks.
#pragma once

#include <device/block_task.cuh>
#include <device/chain.cuh>
#include <device/laps.cuh>

namespace everkernel::detail {

/// Each thread starts with an even share. If a streaming type asks, the helpers lend some outside block tasks.
inline constexpr int kEvenRegisters = 168, kComputeRegisters = 208, kHelperRegisters = 88;

__device__ __forceinline__ void set_up_block(const Launch& launch) {
  BlockState& state = block_state();
  for (SharedWord* word : {&state.fetched, &state.loaded, &state.retired, &state.block_request, &state.leaving,
                           &state.aborted, &state.stall}) {
    word->store(0);
  }
  for (int stage = 0; stage < kMaxStages; ++stage) {
    state.full[stage].initialise(Mbarrier::kCopyArrivals);
    state.empty[stage].initialise(kComputeWarps);
  }
  fence_bulk_copies_to_shared();
  state.exit_status = 0;
  state.ring = {};
  state.clerk = Clerk(launch, blockIdx.x);
  state.watchdog = {};
  state.watched_at = now_cycles();
  trace_set_up(launch);
  if (faces_host(launch)) state.relay = Relay(launch, state.mailbox), state.herald = Herald(launch);
}

/// Runs the task that all warps were called to, and those that it leads on to. `number` becomes that of the last.
/// Returns false if the launch is aborted between two.
template <class Variants>
__device__ __forceinline__ bool run_block_tasks(const Launch& launch, std::uint32_t& number) {
  number = block_state().block_request.acquire() - 1;
  for (;;) {
    number = run_block_task<Variants>(launch, number);
    const bool laps = may_lap(number), chains = is_chained<Variants>(number);
    __syncthreads();
    if (laps && takes_lap(launch, number)) continue;
    if (thread_anew() == kSignallingThread) retire(launch, number);
    if (!chains) return true;
    if (!await_chained(launch, ++number)) return false;
  }
}

template <class Variants>
__device__ __forceinline__ void main_loop(const Launch& launch) {
  static_assert(ring_shape<Variants>().stages >= kLeastStages,
                "One streaming type's Shared and another's kStageCapacity leave the ring too few stages on this GPU.");
  constexpr bool kLends = EVERKERNEL_SM90A && wants_registers<Variants>();
  BlockState& state = block_state();
  if (thread_anew() == 0) set_up_block(launch);
  // A launch that was queued behind an aborted one must not replay its commands.
  if (__syncthreads_or(threadIdx.x == 32 && is_aborted(launch))) return;

  for (std::uint32_t number = 0;; ++number) {
    // Through a shuffle ptxas knows that the lanes agree. It then needs no second path for each vote of a warp's job.
    const std::uint32_t warp = from_first_lane(thread_anew() / 32);
    if (warp < kComputeWarps) {
      if constexpr (kLends) take_registers<kComputeRegisters>();
      be_compute<Variants>(launch, number);
      if constexpr (kLends) sync_compute_warps(), give_registers<kEvenRegisters>();
    } else {
      if constexpr (kLends) give_registers<kHelperRegisters>();
      if (warp == kLoaderWarp) {
        if constexpr (!kSharesSm) be_loader<Variants>(launch, number);
      } else if (thread_anew() / 32 == kClerkWarp) {
        // In uniform registers, the state of these three jobs would spill.
        be_clerk(launch, number);
      } else if (faces_host(launch)) {
        thread_anew() / 32 == kRelayWarp ? be_relay(launch, number) : be_herald(launch, number);
      }
      if constexpr (kLends) sync_helper_warps(), take_registers<kEvenRegisters>();
    }
    __syncthreads();
    if (state.leaving.acquire() != 0 || !run_block_tasks<Variants>(launch, number)) {
      if (thread_anew() == 0) store_relaxed(launch.device->control.health.compute[blockIdx.x], state.exit_status);
      return;
    }
  }
}

}  // namespace everkernel::detail
