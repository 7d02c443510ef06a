// The device's half of the contract for streaming tasks: what `load` and `run` are given.
#pragma once

#include <everkernel/hand_off.hpp>
#include <everkernel/tile.hpp>

#include <device/ring_reader.cuh>
#include <device/ring_writer.cuh>

namespace everkernel {

/// A cap on pending loads that keeps memory busy and still lets other traffic pass. A streaming type has it unless it
/// declares its own `static constexpr int kBytesInFlight`.
inline constexpr int kDefaultBytesInFlight = EVERKERNEL_BYTES_IN_FLIGHT;

/// A type whose stages must hold more than kStageBytes declares `static constexpr int kStageCapacity`, up to this.
inline constexpr int kMaxStageCapacity = 20 * 1024;

/// Given to `load`, which one warp runs ahead of `run`. All 32 lanes make the same calls with the same values.
class LoadingTile : public Tile {
 public:
  __device__ LoadingTile(Tile tile, detail::RingWriter& ring, int capacity, int cap)
      : Tile(tile), lane(detail::lane()), bytes_in_flight(cap), ring_(ring), capacity_(capacity) {
    detail::make_opaque(lane);
    __builtin_assume(lane < 32);
  }

  /// Like StreamingTile::thread.
  std::uint32_t lane;

  /// The cap on pending loads, for the copies that follow. It may be a stage higher while the ring runs low.
  int bytes_in_flight;
  /// Whether any SM will soon read the same bytes again. If not, they are the first to leave L2.
  bool rereads = false;

  /// For the library's own tasks, whose copies need no checks.
  __device__ detail::RingWriter& ring() const { return ring_; }

  /// Waits for up to four stages at once, which is quicker than one by one. No cap applies to their copies.
  __device__ void reserve(int stages) { ring_.reserve(reserved_ = stages); }

  /// Appends to the next stage, which holds up to kStageBytes. Address and size are multiples of 16.
  __device__ void copy(const void* source, std::uint32_t bytes) { copy<1>(source, bytes, 0); }

  /// Appends kCount pieces whose addresses are `stride` apart.
  template <int kCount>
  __device__ void copy(const void* source, std::uint32_t bytes, std::size_t stride) {
    ring_.copy<kCount>(source, bytes, stride, rules());
    has_copied_ = true;
  }

  /// Appends `count` pieces of `bytes` each, up to 32. Here the lanes differ: lane i gives the address of piece i.
  __device__ void gather(const void* source, std::uint32_t bytes, std::uint32_t count) {
    ring_.gather(source, bytes, count, rules());
    has_copied_ = true;
  }

  /// Hands the stage to `run`, with a word of your choice.
  __device__ void commit(std::uint32_t note = 0) {
    ring_.commit(note, has_copied_ || reserved_ > 0);
    reserved_ = reserved_ > 0 ? reserved_ - 1 : 0;
    has_copied_ = false;
  }

 private:
  __device__ detail::CopyRules rules() const {
    return {static_cast<std::uint32_t>(capacity_), static_cast<std::uint32_t>(bytes_in_flight), rereads, reserved_ > 0};
  }

  detail::RingWriter& ring_;
  int capacity_;
  int reserved_ = 0;
  bool has_copied_ = false;
};

/// What `load` committed, in shared memory.
struct Stage {
  void* data;
  std::uint32_t note;
  /// False if the command was aborted before it came: `data` and `note` then hold anything, so derive no address from
  /// them.
  bool valid;
  std::uint32_t place;  ///< In the ring.
};

/// Given to `run`, which kStreamingThreads threads enter. Every warp acquires and releases every stage.
class StreamingTile : public Tile {
 public:
  __device__ StreamingTile(Tile tile, detail::RingReader& ring) : Tile(tile), thread(threadIdx.x), ring_(ring) {
    detail::forget(thread);
  }

  /// threadIdx.x, but new for each tile as far as the compiler knows. What a task derives from threadIdx.x it may
  /// compute once for the kernel's whole life, in registers that all other tasks then lack.
  std::uint32_t thread;

  /// The size of the ring: at least 4, and known when the kernel is compiled.
  __device__ int stages() const { return ring_.stages(); }

  /// Waits for the next stage. A warp may hold several, within any `stages()` in a row.
  __device__ Stage acquire() {
    std::uint32_t place;
    const bool valid = ring_.acquire(place);
    return {ring_.data(place), detail::block_state().note[place], valid, place};
  }

  /// A stage that only wgmma has read needs no fence.
  template <bool kFence = true>
  __device__ void release(const Stage& stage) {
    if (kFence) detail::fence_bulk_copies_to_shared();
    ring_.release(stage.place, stage.valid);
  }

  /// For the library's own tasks.
  __device__ detail::RingReader& ring() const { return ring_; }

  /// The streaming scope's `__syncthreads`.
  __device__ void sync() { detail::sync_compute_warps(); }

  /// Spins until `done()`, under the runtime's deadline. Returns false if the command was aborted instead.
  /// Tiles may wait for each other only if the task has at most one per SM.
  template <class Predicate>
  __device__ bool wait_until(Predicate done) {
    return detail::spin_until(done, detail::Stall::peers);
  }

 private:
  detail::RingReader& ring_;
};

}  // namespace everkernel
