// Runs an SM's tiles of a block or grid task. All threads come here, and the task has all their registers.
#pragma once

#include <device/compute.cuh>

namespace everkernel::detail {

/// The base of a type that has been compiled alone, and that the JIT links in as this function.
template <auto kFunction>
struct LinkedType {
  static __device__ __forceinline__ void run_linked(std::uint32_t number, TileNumber tile) {
    kFunction(number, tile.index, tile.count);
  }
};

template <class Type>
__device__ __noinline__ void run_block_tile_apart(std::uint32_t number, TileNumber tile) {
  call_block_tile<Type>(number, tile);
}

template <class Variants>
__device__ __forceinline__ void run_block_tile(const Launch& launch, std::uint32_t number, TileNumber tile) {
  Variants::block(block_state().work[number % kWorkSlots].instruction.variant, [&]<class Type>() {
    if constexpr (requires { Type::run_linked(number, tile); }) {
      converge_warp();
      Type::run_linked(number, tile);
    } else if constexpr (IsCompiledApart<Type>) {
      converge_warp();
      run_block_tile_apart<Type>(number, tile);
    } else {
      call_block_tile<Type>(number, tile);
    }
    if constexpr (HasShared<Type> && (has_streaming_types<Variants>() || !kChains))
      fence_bulk_copies_to_shared();  // It had the ring.
  });
  // The clerk, who would look, is in the task too.
  if (threadIdx.x == kSignallingThread && is_time_to_watch() && is_aborted(launch)) block_state().aborted.release(1);
}

inline constexpr std::uint32_t kNoTile = 0xFFFFFFFF;

#ifdef EVERKERNEL_DYNAMIC

/// A claim takes a trip through memory, which a tile hides if the next is claimed before it. But then the next waits
/// for it, while other SMs may be free. So that is done only while each SM has this many tiles to come,
/// and not where other blocks on the SM hide the trip.
inline constexpr std::uint32_t kLeastTilesToClaimEarly = 4;

/// Registers may be scarce, so nothing but an early claim is kept through a tile.
template <class Variants>
__device__ __forceinline__ void run_block_task(const Launch& launch, std::uint32_t number) {
  BlockState& state = block_state();
  const Work* work = &state.work[number % kWorkSlots];
  TileNumber tile{work->instruction.tile, tiles_of(*work)};
  if (thread_anew() == kSignallingThread) state.tile_count.store(tile.count);
  while (tile.index < tile.count) {
    std::uint32_t next = kNoTile;
    if (!kSharesSm && thread_anew() == kSignallingThread &&
        tile.count - tile.index > kLeastTilesToClaimEarly * work->instruction.stride) {
      next = claim_tile(launch, *work, tile.count);
    }
    run_block_tile<Variants>(launch, number, tile);
    number = state.block_request.acquire() - 1;
    work = &state.work[number % kWorkSlots];
    if (work->instruction.tiles <= work->instruction.stride) return;

    __syncthreads();
    tile.count = state.tile_count.acquire();
    if (tile.count <= work->instruction.stride) return;
    if (thread_anew() == kSignallingThread) {
      if (next == kNoTile) next = claim_tile(launch, *work, tile.count);
      state.next_tile.store(state.aborted.acquire() == 0 ? next : kNoTile);
      note_progress(launch);
    }
    __syncthreads();
    tile.index = state.next_tile.acquire();
  }
}

#else

template <class Variants>
__device__ __forceinline__ void run_block_task(const Launch& launch, std::uint32_t number) {
  const Instruction& instruction = block_state().work[number % kWorkSlots].instruction;
  for (std::uint32_t index = instruction.tile; index < instruction.tiles; index += instruction.stride) {
    if (index != instruction.tile) {
      if (__syncthreads_or(threadIdx.x == kSignallingThread && block_state().aborted.acquire() != 0)) break;
      if (threadIdx.x == 0) note_progress(launch);
    }
    run_block_tile<Variants>(launch, number, {index, instruction.tiles});
  }
}

#endif

}  // namespace everkernel::detail
