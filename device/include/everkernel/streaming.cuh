// The device's half of the contract for streaming tasks: what `load` and `run` are given.
#pragma once

#include <everkernel/tile.hpp>

#include <device/ring.cuh>

namespace everkernel {

/// A cap on pending loads that keeps memory busy and still lets other traffic pass. A streaming type has it unless it
/// declares its own `static constexpr int kBytesInFlight`.
inline constexpr int kDefaultBytesInFlight = EVERKERNEL_BYTES_IN_FLIGHT;

/// Given to `load`, which one warp runs ahead of `run`. All 32 lanes make the same calls with the same values.
class LoadingTile : public Tile {
 public:
  __device__ LoadingTile(Tile tile, detail::RingWriter& ring, int bytes_in_flight)
      : Tile(tile), ring_(ring), bytes_in_flight_(bytes_in_flight) {}

  /// Appends to the next stage, which holds up to kStageBytes. Address and size are multiples of 16.
  __device__ void copy(const void* source, std::uint32_t bytes) { ring_.copy(source, bytes, bytes_in_flight_); }

  /// Hands the stage to `run`, with a word of your choice.
  __device__ void commit(std::uint32_t note = 0) { ring_.commit(note); }

 private:
  detail::RingWriter& ring_;
  int bytes_in_flight_;
};

/// What `load` committed, in shared memory.
struct Stage {
  void* data;
  std::uint32_t note;
  /// False if the command was aborted before it came: `data` and `note` then hold anything, so derive no address from
  /// them.
  bool valid;
};

/// Given to `run`, which kStreamingThreads threads enter. Every warp acquires and releases every stage, in order.
class StreamingTile : public Tile {
 public:
  __device__ StreamingTile(Tile tile, detail::RingReader& ring) : Tile(tile), thread(threadIdx.x), ring_(ring) {
    asm volatile("" : "+r"(thread));
    __builtin_assume(thread < kStreamingThreads);
  }

  /// threadIdx.x, but new for each tile as far as the compiler knows. What a task derives from threadIdx.x it may
  /// compute once for the kernel's whole life, in registers that all other tasks then lack.
  std::uint32_t thread;

  /// Waits for the next stage. Release it before acquiring another.
  __device__ Stage acquire() {
    const bool valid = ring_.acquire();
    return {ring_.data(), ring_.note(), valid};
  }

  __device__ void release(const Stage& stage) { ring_.release(stage.valid); }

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
