// What the kernel keeps at the start of shared memory. The ring follows, then the streaming tasks' scratch; a block or
// grid task has both.
#pragma once

#include <device/protocol/clerk.hpp>
#include <device/protocol/herald.hpp>
#include <device/protocol/relay.hpp>
#include <device/protocol/tiles.hpp>
#include <device/protocol/trace.hpp>
#include <device/protocol/waits.hpp>
#include <device/protocol/watchdog.hpp>
#include <device/ptx.cuh>

namespace everkernel::detail {

inline constexpr int kMaxStages = 16;
inline constexpr int kComputeWarps = kStreamingThreads / 32;
/// Enough to let the loader fill the ring with one stage from each.
inline constexpr int kWorkSlots = 16;

/// A place in the ring.
struct RingCursor {
  std::uint32_t stage;
  std::uint32_t lap;

  __device__ void advance(int stages) {
    if (++stage == stages) stage = 0, ++lap;
  }
  /// By at most a lap.
  __device__ void advance(int stages, int count) {
    stage += count;
    lap += stage >= stages ? 1 : 0;
    stage = min(stage, stage - stages);
  }
  __device__ std::uint32_t parity() const { return lap & 1; }
  __device__ std::uint32_t word() const { return lap * kMaxStages + stage; }
};

struct BlockState {
  Work work[kWorkSlots];
  std::uint32_t ring_after[kWorkSlots];  // Where the loader left the ring after each.

  // Counts of Work: the clerk has published it, the loader is through with it, it has run.
  SharedWord fetched;
  SharedWord loaded;
  SharedWord retired;

  // Calls the other warps away from their jobs: one more than the number of the Work that needs the whole block.
  SharedWord block_request;
  SharedWord leaving;  // They come to exit instead.
  SharedWord aborted;
  SharedWord stall;           // Why a task gave up.
  std::uint64_t exit_status;  // The Status to report on leaving.

  Mbarrier full[kMaxStages];
  Mbarrier empty[kMaxStages];
  std::uint32_t note[kMaxStages];

  // The jobs keep their state here while their warps are in a block task, which so has all registers.
  RingCursor ring;
  struct Parked {
    SharedWord number;
    SharedWord index;
  } parked[kComputeWarps];  // Each compute warp's Work and tile, during a task that wants more registers.
  Clerk clerk;
  Relay relay;
  Herald herald;
  Watchdog watchdog;
  std::uint32_t watched_at;
  Command clerk_command;
  Command relay_command;
  Mailbox mailbox;
  Command herald_command;

  TrackWriter runs;  // Only a kernel that traces uses these.
  TrackWriter loads;

  SharedWord next_tile;   // Of a block task, as one thread has claimed it.
  SharedWord tile_count;  // Its number of tiles.
};
static_assert(sizeof(BlockState) <= kReservedSharedBytes);

extern __shared__ __align__(128) Byte shared_memory[];

__device__ __forceinline__ BlockState& block_state() { return *reinterpret_cast<BlockState*>(shared_memory); }
__device__ __forceinline__ Byte* task_memory() { return shared_memory + kReservedSharedBytes; }

/// The clerk keeps the deadline for the whole block, so every other wait only has to look at its flag.
template <class Predicate>
__device__ __forceinline__ bool spin_until(Predicate done) {
  while (!done()) {
    if (block_state().aborted.acquire() != 0) return false;
  }
  return true;
}

/// For a wait inside a task.
template <class Predicate>
__device__ __forceinline__ bool spin_until(Predicate done, Stall stall) {
  if (spin_until(done)) return true;
  block_state().stall.store(static_cast<std::uint32_t>(stall));
  return false;
}

/// For a wait that a whole warp leaves together.
template <class Predicate>
__device__ __forceinline__ bool warp_spin_until(Predicate done) {
  while (!all_lanes(done())) {
    if (all_lanes(block_state().aborted.acquire() != 0)) return false;
  }
  return true;
}

/// The same, inside a streaming tile. It is quicker than lanes that leave one by one.
template <class Predicate>
__device__ __forceinline__ void warp_spin_until(Predicate done, Stall stall) {
  if (!warp_spin_until(done)) block_state().stall.store(static_cast<std::uint32_t>(stall));
}

}  // namespace everkernel::detail
