// The kernel's hooks for a trace. Unless the JIT defines EVERKERNEL_TRACE, they leave no instruction behind.
#pragma once

#include <device/block_state.cuh>

namespace everkernel::detail {

#ifdef EVERKERNEL_TRACE

// The writers live in shared memory, so a task keeps all its registers.

__device__ __forceinline__ void trace_set_up(const Launch& launch) {
  block_state().runs = TrackWriter(launch, blockIdx.x, Track::runs);
  block_state().loads = TrackWriter(launch, blockIdx.x, Track::loads);
}

// The signalling thread calls these three. It writes after its signal, which would otherwise wait for the record.
__device__ __forceinline__ void trace_run_begins() { block_state().runs.begin(); }
__device__ __forceinline__ void trace_run_ends() { block_state().runs.end(); }
__device__ __forceinline__ void trace_signalled(const Launch& launch, const Work& work) {
  if (work.instruction.tile < work.instruction.tiles) block_state().runs.write(launch, work);
}

/// One of the loader's lanes calls it.
__device__ __forceinline__ void trace_bytes(std::uint32_t bytes) { block_state().loads.add_bytes(bytes); }

// The loader's whole warp calls these three.
__device__ __forceinline__ void trace_load_begins() {
  if (lane() == 0) block_state().loads.begin();
}
__device__ __forceinline__ void trace_stage(std::uint32_t bytes) {
  if (lane() == 0) trace_bytes(bytes);
}
__device__ __forceinline__ void trace_load_ends(const Launch& launch, const Work& work) {
  TrackWriter& loads = block_state().loads;
  if (lane() == 0 && loads.bytes() > 0) loads.end(), loads.write(launch, work);
}

#else

__device__ __forceinline__ void trace_set_up(const Launch&) {}
__device__ __forceinline__ void trace_run_begins() {}
__device__ __forceinline__ void trace_run_ends() {}
__device__ __forceinline__ void trace_signalled(const Launch&, const Work&) {}
__device__ __forceinline__ void trace_bytes(std::uint32_t) {}
__device__ __forceinline__ void trace_load_begins() {}
__device__ __forceinline__ void trace_stage(std::uint32_t) {}
__device__ __forceinline__ void trace_load_ends(const Launch&, const Work&) {}

#endif

}  // namespace everkernel::detail
