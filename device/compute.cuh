// The job of the compute warps: wait for an instruction's dependencies, run its tiles, signal.
#pragma once

#include <device/helpers.cuh>

namespace everkernel::detail {

/// A release waits for the SM's stores, so it is not left to the warp that polls for the next instruction.
inline constexpr int kSignallingThread = kStreamingThreads - 32;

/// Only the first report counts, since the later ones follow from it.
__device__ __forceinline__ void report(const Status& status) {
  if (block_state().exit_status == 0) block_state().exit_status = status.word();
}

/// A fault takes the device's memory with it, so which of a user's tasks it came from is told through the host's.
__device__ __forceinline__ bool is_announced([[maybe_unused]] const Work& work) {
#ifdef EVERKERNEL_USER_TYPES
  return work.instruction.has(Instruction::kAnnounces) && work.instruction.tile < work.instruction.tiles;
#else
  return false;
#endif
}

__device__ __forceinline__ void announce(const Launch& launch, const Work& work, Stall doing) {
  if (is_announced(work)) store_relaxed<kSystem>(launch.host->inside[blockIdx.x], status_of(work, doing).word());
}

/// One thread calls it for a grid task. `test` is given a condition, and polls it once or a few times.
template <class Test>
__device__ __forceinline__ bool pass_gate(const Launch& launch, const Work& work, Test test) {
  // Or what follows from it would keep two registers for the kernel's whole life.
  std::uint32_t sm = blockIdx.x;
  make_opaque(sm);
  Gate gate(launch, sm);
  if (gate.is_open()) return true;
  spin_until([&] { return test([&] { return gate.decided(); }); });
  if (gate.settle()) return true;
  report(status_of(work, Stall::gate));
  return false;
}

/// One warp calls it. Returns false if the launch is aborted first.
template <class Test>
__device__ __forceinline__ bool await_dependencies(const Launch& launch, const Work& work, Test test) {
  if (work.instruction.has(Instruction::kWholeGrid)) return lane() != 0 || pass_gate(launch, work, test);
  Waits waits = Waits::to_run(launch, work);
  if (warp_spin_until([&] { return test([&] { return waits.met(); }); })) return true;
  const Status status = waits.status(work);
  if (lane() == 0) report(status);
  return false;
}

/// The same for Work that the clerk may not have fetched yet.
__device__ __forceinline__ bool await_work(const Launch& launch, std::uint32_t number) {
  BlockState& state = block_state();
  if (has_aborted() || !warp_spin_until([&] { return state.fetched.acquire() != number; })) return false;
  const Work& work = state.work[number % kWorkSlots];
  return !has_waits(work.instruction) || await_dependencies(launch, work, [](auto done) { return done(); });
}

__device__ __forceinline__ void free_slot(const Launch& launch, std::uint32_t number) {
  trace_signalled(launch, block_state().work[number % kWorkSlots]);
  // All reads of the slot have returned, and a release would wait for the signal to land.
  block_state().retired.store(number + 1);
}

/// The signalling thread calls it, when all that ran the instruction are done.
__device__ __forceinline__ void retire(const Launch& launch, std::uint32_t number) {
  BlockState& state = block_state();
  const Work& work = state.work[number % kWorkSlots];
  trace_run_ends();
  const Signal signal(work);
  const bool aborted = state.aborted.acquire() != 0;
  if (aborted && work.instruction.tile < work.instruction.tiles) {
    const auto stall = static_cast<Stall>(state.stall.acquire());
    report(status_of(work, stall != Stall::none ? stall : Stall::running));
  }
  if (!aborted) signal.send(launch, state.mailbox);
  announce(launch, work, Stall::none);
  free_slot(launch, number);
}

/// Whether a streaming instruction ended in order: its waits were met, and it read just the stages loaded for it.
__device__ __forceinline__ bool check_streaming(const Launch& launch, std::uint32_t number, RingCursor position) {
  if constexpr (kSharesSm) return true;  // It had no tiles, and there is no loader.
  BlockState& state = block_state();
  const bool loaded = spin_until([&] { return reached(state.loaded.acquire(), number + 1); });
  Stall stall = static_cast<Stall>(state.stall.acquire());
  if (stall == Stall::none && !loaded) stall = Stall::loader;
  if (stall == Stall::none && state.ring_after[number % kWorkSlots] != position.word()) stall = Stall::unread_stages;
  if (stall == Stall::none) return true;
  report(status_of(state.work[number % kWorkSlots], stall));
  raise_fault(launch);
  return false;
}

/// Whether an instruction tells nobody of its end, and the next is a streaming one that waits for nobody. That is the
/// rule between hand-offs, where each cycle counts, and one barrier then does for both.
__device__ __forceinline__ bool leads_straight_on(std::uint32_t number) {
  constexpr std::uint16_t kTells =
      Instruction::kSignals | Instruction::kEndsRound | Instruction::kSolo | Instruction::kAnnounces;
  constexpr std::uint16_t kWaits =
      Instruction::kAfterRound | Instruction::kWholeBlock | Instruction::kWholeGrid | Instruction::kLeave;
  const BlockState& state = block_state();
  if (state.work[number % kWorkSlots].instruction.has(kTells) || state.fetched.acquire() == number + 1) return false;
  const Instruction& next = state.work[(number + 1) % kWorkSlots].instruction;
  return next.waits == 0 && !next.has(kWaits);
}

/// All compute warps call it when they are done with a streaming instruction. Returns whether they may run the next.
__device__ __forceinline__ bool end_streaming(const Launch& launch, std::uint32_t number, RingCursor position) {
  BlockState& state = block_state();
  // Before the barrier, so that the first warp sees a fault before it admits the next instruction.
  const bool retires = threadIdx.x == kSignallingThread && check_streaming(launch, number, position);
  const bool is_quick = retires && leads_straight_on(number);
  if (is_quick) note_progress(launch);
  // Each looks for itself, since a warp that gave up may have done so long after the signalling thread came here.
  if (!all_compute_warps(state.aborted.acquire() == 0 && (is_quick || threadIdx.x != kSignallingThread))) {
    if (retires) retire(launch, number);
    return false;
  }
  if (is_quick) {
    trace_run_ends();
    free_slot(launch, number);
  }
  return true;
}

/// Returns where it leaves the ring.
template <class Variants, class Type>
__device__ __forceinline__ RingCursor run_tile(std::uint32_t number, TileNumber given, RingCursor at) {
  constexpr RingShape kRing = ring_shape<Variants>();
  RingReader ring(at, kRing);
  StreamingTile tile(tile_of(block_state().work[number % kWorkSlots], given), ring);
  call_run<Type>(block_state().work[number % kWorkSlots], tile, kRing.memory(kRing.stages));
  return ring.position();
}

/// The compiler's time grows much faster than a function's length. All passes in registers, so the call needs no stack.
template <class Variants, class Type>
__device__ __noinline__ RingCursor run_tile_apart(std::uint32_t number, TileNumber given, RingCursor at) {
  return run_tile<Variants, Type>(number, given, at);
}

/// This warp's. The offset comes last, so that no part of the address is worth keeping through a task.
__device__ __forceinline__ BlockState::Parked& parking_place() {
  auto& first = block_state().parked[0];
  std::uint32_t address = shared_address(shared_memory) + thread_anew() / 32 * sizeof(first);
  make_opaque(address);
  const std::uint32_t offset = reinterpret_cast<Byte*>(&first) - shared_memory;
  return at_shared_address<BlockState::Parked>(address + offset);
}

/// Runs streaming instructions, then calls the other warps to a block task or to leave.
template <class Variants>
__device__ __forceinline__ void be_compute(const Launch& launch, std::uint32_t number) {
  BlockState& state = block_state();
  RingCursor ring = state.ring;
  for (bool is_admitted = false;; ++number) {
    const bool may_run = is_admitted || all_compute_warps(threadIdx.x >= 32 || await_work(launch, number));
    const Work& work = state.work[number % kWorkSlots];
    const Instruction& instruction = work.instruction;
    if (threadIdx.x == kSignallingThread) trace_run_begins();
    if (threadIdx.x == kSignallingThread && may_run) announce(launch, work, Stall::running);
    if (!may_run || instruction.has(Instruction::kWholeBlock | Instruction::kLeave)) {
      if (thread_anew() != 0) return;
      state.ring = ring;
      if (!may_run || instruction.has(Instruction::kLeave)) state.leaving.store(1);
      state.block_request.store(number + 1);
      return;
    }

    // Its number is read again wherever it is needed, so that it takes no register during a task.
    const Work* running = &work;
    for (std::uint32_t index = instruction.tile; index < running->instruction.tiles;
         index += running->instruction.stride) {
      if (index != running->instruction.tile) {
        if (!all_compute_warps(state.aborted.acquire() == 0)) break;
        if (thread_anew() == 0) note_progress(launch);
      }
      const TileNumber tile{index, running->instruction.tiles};
      // If the warp might diverge here, each level of the switch would hold a register through the task.
      Variants::streaming(uniform(running->instruction.variant), [&]<class Type>() {
        if constexpr (IsCompiledApart<Type>) {
          converge_warp();
          ring = run_tile_apart<Variants, Type>(running->number, tile, ring);
        } else if constexpr (requires { requires static_cast<bool>(Type::kMoreRegisters); }) {
          // Whatever stayed in a register here might be spilled for all other tasks too.
          parking_place().index.store(index);
          parking_place().number.store(running->number);
          ring = run_tile<Variants, Type>(running->number, tile, ring);
          index = parking_place().index.acquire();
          running = &state.work[parking_place().number.acquire() % kWorkSlots];
        } else {
          ring = run_tile<Variants, Type>(running->number, tile, ring);
        }
      });
    }
    number = running->number;
    is_admitted = end_streaming(launch, number, ring);
  }
}

}  // namespace everkernel::detail
