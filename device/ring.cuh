// The load ring: stages of shared memory that the loader fills and the compute warps drain.
#pragma once

#include <device/block_state.cuh>

namespace everkernel::detail {

class RingReader {
 public:
  __device__ RingReader(RingCursor at, int stages) : at_(at), stages_(stages) {}

  __device__ bool acquire() {
    return spin_until([&] { return block_state().full[at_.stage].has_passed(at_.parity()); }, Stall::stage);
  }

  __device__ void* data() const { return stage_memory(at_.stage); }
  __device__ std::uint32_t note() const { return block_state().note[at_.stage]; }

  __device__ void release(bool acquired) {
    fence_bulk_copies_to_shared();
    __syncwarp();
    if (acquired && lane() == 0) block_state().empty[at_.stage].arrive();
    at_.advance(stages_);
  }

  __device__ RingCursor position() const { return at_; }

 private:
  RingCursor at_;
  int stages_;
};

/// A whole warp uses it. After a failure it does nothing more.
class RingWriter {
 public:
  __device__ RingWriter(RingCursor at, int stages) : at_(at), oldest_(at), stages_(stages) {}

  __device__ void copy(const void* source, std::uint32_t bytes, std::uint32_t bytes_in_flight) {
    if ((reinterpret_cast<std::uintptr_t>(source) | bytes) % 16 != 0 || bytes > kStageBytes - filled_) {
      stall_ = Stall::bad_copy;
    }
    if (!open()) return;
    // Pending loads queue ahead of hand-off traffic in L2, so a deep ring is filled a little at a time.
    while (pending_stages_ > 0 && pending_bytes_ + bytes > bytes_in_flight) land_oldest();
    if (bytes > 0) block_state().full[at_.stage].copy(stage_memory(at_.stage) + filled_, source, bytes);
    filled_ += bytes;
    pending_bytes_ += bytes;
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
  __device__ bool open() {
    if (stall_ != Stall::none) return false;
    if (is_open_) return true;
    if (pending_stages_ == stages_) land_oldest();
    is_open_ = warp_spin_until([&] { return block_state().empty[at_.stage].has_passed(at_.parity() ^ 1); });
    if (!is_open_) stall_ = Stall::free_stage;
    return is_open_;
  }

  __device__ void close(std::uint32_t note) {
    if (lane() == 0) block_state().note[at_.stage] = note, block_state().bytes[at_.stage] = filled_;
    block_state().full[at_.stage].arrive_after_copies();
    __syncwarp();
    at_.advance(stages_);
    ++pending_stages_;
    filled_ = 0;
    is_open_ = false;
  }

  /// A copy always lands, so this needs no deadline.
  __device__ void land_oldest() {
    pending_bytes_ -= block_state().bytes[oldest_.stage];
    while (!block_state().full[oldest_.stage].has_passed(oldest_.parity())) {
    }
    oldest_.advance(stages_);
    --pending_stages_;
  }

  RingCursor at_;
  RingCursor oldest_;  // Of the committed stages that may not have landed.
  int stages_;
  int pending_stages_ = 0;
  std::uint32_t pending_bytes_ = 0;
  std::uint32_t filled_ = 0;
  bool is_open_ = false;
  Stall stall_ = Stall::none;
};

}  // namespace everkernel::detail
