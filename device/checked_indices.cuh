// The kernel's part of RuntimeOptions::check_indices. Without that option, none of it is compiled.
//
// EVERKERNEL_CHECKED is a string with a digit for each variant: 1 for a user's type, and 0 for one of the library's.
#pragma once

#include <device/block_state.cuh>
#include <device/protocol/stray_index.hpp>

namespace everkernel::detail {

// Each thread reads only what it has written itself.
struct CheckedThread {
  Health* health;
  const Work* work;  // Null in a task that is not checked.
};
__device__ CheckedThread checked_threads[kMaxSms][kBlockThreads];

__device__ __forceinline__ CheckedThread& checked_thread() { return checked_threads[blockIdx.x][threadIdx.x]; }

__device__ __forceinline__ void begin_checking(const Launch& launch) {
  checked_thread().health = &launch.device->control.health;
}

__device__ __forceinline__ void begin_checked_tile(const Work& work) {
#ifdef EVERKERNEL_ALONE
  const int variant = 0;
#else
  const int variant = work.instruction.variant;
#endif
  checked_thread().work = EVERKERNEL_CHECKED[variant] == '1' ? &work : nullptr;
}

__device__ __noinline__ bool refuses_index(const void* view, std::size_t index, std::size_t size) {
  const auto [health, work] = checked_thread();
  if (work == nullptr) return false;
  report_stray_index(*health, *work, view, index, size);
  // This SM then signals no more, so the command cannot complete.
  block_state().aborted.release(1);
  return true;
}

}  // namespace everkernel::detail
