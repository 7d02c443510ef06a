// The load ring: stages of shared memory that the loader fills and the compute warps drain.
#pragma once

#include <device/trace.cuh>

namespace everkernel::detail {

/// Known when the kernel is compiled.
struct RingShape {
  int stages;
  int stage_bytes;

  __device__ Byte* memory(int stage) const { return task_memory() + stage * stage_bytes; }
};

class RingReader {
 public:
  __device__ RingReader(RingCursor at, RingShape shape) : at_(at), shape_(shape) {}

  /// Waits for the next stage and moves past it. Returns whether it came.
  __device__ bool acquire(std::uint32_t& stage) {
    stage = at_.stage;
    const bool came = spin_until([&] { return block_state().full[stage].has_passed(at_.parity()); }, Stall::stage);
    at_.advance(shape_.stages);
    return came;
  }

  __device__ void* data(std::uint32_t stage) const { return shape_.memory(stage); }

  static __device__ void release(std::uint32_t stage, bool came) {
    fence_bulk_copies_to_shared();
    __syncwarp();
    if (came && lane() == 0) block_state().empty[stage].arrive();
  }

  __device__ RingCursor position() const { return at_; }

 private:
  RingCursor at_;
  RingShape shape_;
};

/// How a tile's copies are to travel.
struct CopyRules {
  std::uint32_t capacity;
  std::uint32_t bytes_in_flight;
  bool rereads;
};

/// A whole warp uses it. After a failure it does nothing more.
class RingWriter {
 public:
  __device__ RingWriter(RingCursor at, RingShape shape) : at_(at), oldest_(at), shape_(shape) {}

  __device__ void copy(const void* source, std::uint32_t bytes, const CopyRules& rules) {
    if (!make_room((reinterpret_cast<std::uintptr_t>(source) | bytes) % 16 == 0, bytes, rules)) return;
    block_state().full[at_.stage].copy(shape_.memory(at_.stage) + filled_, source, bytes, rules.rereads);
    filled_ += bytes;
  }

  /// The first `count` lanes each name a piece of `bytes`.
  __device__ void gather(const void* source, std::uint32_t bytes, std::uint32_t count, const CopyRules& rules) {
    const bool aligned = all_lanes(lane() >= count || (reinterpret_cast<std::uintptr_t>(source) | bytes) % 16 == 0);
    if (!make_room(aligned && count <= 32 && bytes <= rules.capacity, bytes * count, rules)) return;
    block_state().full[at_.stage].gather(shape_.memory(at_.stage) + filled_, source, bytes, count, rules.rereads);
    filled_ += bytes * count;
  }

  __device__ void commit(std::uint32_t note) {
    if (open()) close(note);
  }

  /// Waits until no copy is on its way.
  __device__ void land_all() {
    if (is_open_) close(0);
    while (pending_stages_ > 0) land_oldest();
  }

  __device__ Stall stall() const { return stall_; }
  __device__ RingCursor position() const { return at_; }

 private:
  /// Returns whether there is anything to copy.
  __device__ bool make_room(bool well_formed, std::uint32_t bytes, const CopyRules& rules) {
    if (!well_formed || bytes > rules.capacity - filled_) stall_ = Stall::bad_copy;
    if (!open()) return false;
    // Pending loads queue ahead of hand-off traffic in L2, so a deep ring is filled a little at a time.
    while (pending_stages_ > 0 && pending_bytes_ + bytes > rules.bytes_in_flight) land_oldest();
    pending_bytes_ += bytes;
    return bytes > 0;
  }

  __device__ bool open() {
    if (stall_ != Stall::none) return false;
    if (is_open_) return true;
    if (pending_stages_ == shape_.stages) land_oldest();
    is_open_ = warp_spin_until([&] { return block_state().empty[at_.stage].has_passed(at_.parity() ^ 1); });
    if (!is_open_) stall_ = Stall::free_stage;
    return is_open_;
  }

  __device__ void close(std::uint32_t note) {
    if (lane() == 0) block_state().note[at_.stage] = note, block_state().bytes[at_.stage] = filled_;
    block_state().full[at_.stage].arrive_after_copies();
    __syncwarp();
    at_.advance(shape_.stages);
    ++pending_stages_;
    trace_stage(filled_);
    filled_ = 0;
    is_open_ = false;
  }

  /// A copy always lands, so this needs no deadline.
  __device__ void land_oldest() {
    pending_bytes_ -= block_state().bytes[oldest_.stage];
    while (!block_state().full[oldest_.stage].has_passed(oldest_.parity())) {
    }
    oldest_.advance(shape_.stages);
    --pending_stages_;
  }

  RingCursor at_;
  RingCursor oldest_;  // Of the committed stages that may not have landed.
  RingShape shape_;
  int pending_stages_ = 0;
  std::uint32_t pending_bytes_ = 0;
  std::uint32_t filled_ = 0;
  bool is_open_ = false;
  Stall stall_ = Stall::none;
};

}  // namespace everkernel::detail
