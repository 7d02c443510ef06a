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
__device__ __forceinline__ void run_block_tile(std::uint32_t variant, std::uint32_t number, TileNumber tile) {
  Variants::block(variant, [&]<class Type>() {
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
}

/// For the end of a tile, since the clerk, who would look, is in the task too.
__device__ __forceinline__ void watch_for_abort(const Launch& launch) {
  if (thread_anew() == kSignallingThread && is_time_to_watch() && is_aborted(launch)) block_state().aborted.release(1);
}

inline constexpr std::uint32_t kNoTile = 0xFFFFFFFF;

#ifdef EVERKERNEL_DYNAMIC

/// For a task that may have more tiles than SMs.
__device__ __forceinline__ std::uint32_t count_tiles(const Work& work) {
  const std::uint32_t count = tiles_of(work);
  if (thread_anew() == kSignallingThread) block_state().tile_count.store(count);
  return count;
}

/// All threads call it after a tile of such a task. It returns whichever tile nobody has yet.
__device__ __forceinline__ TileNumber next_tile(const Launch& launch, const Work& work, std::uint32_t) {
  BlockState& state = block_state();
  __syncthreads();
  const std::uint32_t count = state.tile_count.acquire();
  if (count <= work.instruction.stride) return {kNoTile, count};
  if (thread_anew() == kSignallingThread) {
    const std::uint32_t next = claim_tile(launch, work, count);
    state.next_tile.store(state.aborted.acquire() == 0 ? next : kNoTile);
    note_progress(launch);
  }
  __syncthreads();
  return {state.next_tile.acquire(), count};
}

#else

__device__ __forceinline__ std::uint32_t count_tiles(const Work& work) { return work.instruction.tiles; }

__device__ __forceinline__ TileNumber next_tile(const Launch& launch, const Work& work, std::uint32_t last) {
  if (threadIdx.x == 0) note_progress(launch);
  const bool aborted = __syncthreads_or(threadIdx.x == kSignallingThread && block_state().aborted.acquire() != 0);
  return {aborted ? kNoTile : last + work.instruction.stride, work.instruction.tiles};
}

#endif

/// Returns `number`, which it reads again after each tile, since registers may be scarce.
template <class Variants>
__device__ __forceinline__ std::uint32_t run_block_task(const Launch& launch, std::uint32_t number) {
  BlockState& state = block_state();
  const Work* work = &state.work[number % kWorkSlots];
  // Reads that go out together cost the time of one.
  std::uint32_t variant = work->instruction.variant;
  make_opaque(variant);
  TileNumber tile{work->instruction.tile, work->instruction.tiles};
  if (tile.count > work->instruction.stride) tile.count = count_tiles(*work);
  while (tile.index < tile.count) {
    run_block_tile<Variants>(variant, number, tile);
    const bool is_due = is_watch_due();
    number = state.block_request.acquire() - 1;
    work = &state.work[number % kWorkSlots];
    const bool has_more = work->instruction.tiles > work->instruction.stride;
    if (!is_due & !has_more) break;
    if (is_due) watch_for_abort(launch);
    if (!has_more) break;
    tile = next_tile(launch, *work, tile.index);
    variant = work->instruction.variant;
  }
  return number;
}

}  // namespace everkernel::detail
