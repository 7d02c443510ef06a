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

  /// Waits for the next stage and, if it comes, moves past it and returns true.
  __device__ bool acquire(std::uint32_t& stage) {
    stage = at_.stage;
    const auto has_come = [&] { return block_state().full[stage].has_passed(at_.parity()); };
    if (!has_come()) [[unlikely]] {
      // A lap further on, its parity would pass for that of a stage that has come.
      if (!spin_until(has_come, Stall::stage)) return false;
    }
    at_.advance(shape_.stages);
    return true;
  }

  __device__ int stages() const { return shape_.stages; }
  __device__ void* data(std::uint32_t stage) const { return shape_.memory(stage); }

  static __device__ void release(std::uint32_t stage, bool came) {
    __syncwarp();
    block_state().empty[stage].arrive_once(came);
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
  bool reserved;  ///< The stage is known to be free, and no cap applies.
};

/// A whole warp uses it. After a failure it does nothing more.
///
/// One warp runs all this for every stage, a dependent instruction at a time, so it has few of them and hardly a
/// branch: lane s looks after stage s, and one vote says whether a copy may start.
class RingWriter {
 public:
  __device__ RingWriter(RingCursor at, RingShape shape)
      : at_(at), shape_(shape), lane_(lane()), parity_(at.parity() ^ (lane_ >= at.stage ? 1 : 0)) {}

  /// Waits until the next `count` stages are free.
  __device__ void reserve(std::uint32_t count) {
    const std::uint32_t ahead = lane_ - at_.stage + (lane_ < at_.stage ? shape_.stages : 0);
    await(block_state().empty[lane_], (lane_ < shape_.stages) & (ahead < count));
  }

  /// Copies kCount pieces that are `stride` apart.
  template <int kCount>
  __device__ void copy(const void* source, std::uint32_t bytes, std::size_t stride, const CopyRules& rules) {
    const bool aligned = (reinterpret_cast<std::uintptr_t>(source) | bytes | stride) % 16 == 0;
    make_room(aligned && bytes <= rules.capacity, bytes * kCount, rules);
    if (stall_ != 0) bytes = 0;
    block_state().full[at_.stage].copy<kCount>(shape_.memory(at_.stage) + filled_, source, bytes, stride,
                                               rules.rereads);
    filled_ += bytes * kCount;
  }

  /// The first `count` lanes each name a piece of `bytes`.
  __device__ void gather(const void* source, std::uint32_t bytes, std::uint32_t count, const CopyRules& rules) {
    const bool aligned = all_lanes(lane_ >= count || (reinterpret_cast<std::uintptr_t>(source) | bytes) % 16 == 0);
    make_room(aligned && count <= 32 && bytes <= rules.capacity, bytes * count, rules);
    if (stall_ != 0) count = 0;
    block_state().full[at_.stage].gather(shape_.memory(at_.stage) + filled_, source, bytes, count, rules.rereads,
                                         lane_);
    filled_ += bytes * count;
  }

  __device__ void commit(std::uint32_t note, bool known_to_be_free) {
    if (!known_to_be_free) reserve(1);
    const bool closes = stall_ == 0 || filled_ > 0, mine = closes && lane_ == at_.stage;
    if (mine) block_state().note[lane_] = note, parity_ ^= 1, pending_ = 1, issued_before_ = issued_;
    block_state().full[at_.stage].arrive_after_copies(filled_, closes, mine);
    trace_stage(filled_);
    at_.advance(shape_.stages);
    issued_ += filled_;
    filled_ = 0;
  }

  /// Waits until no copy is on its way. A copy always lands, so this needs no deadline.
  __device__ void land_all() {
    if (filled_ > 0) commit(0, true);
    while (!all_lanes(block_state().full[lane_].has_passed(parity_, pending_ != 0))) {
    }
  }

  __device__ Stall stall() const { return static_cast<Stall>(stall_); }
  __device__ RingCursor position() const { return at_; }

 private:
  /// Waits until the stage is free and few enough bytes are in flight: pending loads queue ahead of hand-off traffic in
  /// L2, so a deep ring is filled a little at a time.
  __device__ void make_room(bool well_formed, std::uint32_t bytes, const CopyRules& rules) {
    if (!(well_formed & (bytes <= rules.capacity - filled_))) stall_ = static_cast<std::uint32_t>(Stall::bad_copy);
    if (rules.reserved) return;
    const bool is_next = lane_ == at_.stage;
    const std::uint32_t cap = rules.bytes_in_flight + (EVERKERNEL_BULK_COPY && runs_low() ? rules.capacity : 0);
    const bool is_over = issued_ + filled_ + bytes - issued_before_ > cap;
    await((is_next ? block_state().empty : block_state().full)[lane_], is_next | ((pending_ != 0) & is_over));
  }

  /// Whether less than half of the ring is taken. The compute warps are then short of weights rather than hand-offs,
  /// and this SM may use the bandwidth that those with a full ring leave. A loader that copies by itself has no
  /// register to spare for asking.
  __device__ bool runs_low() const {
    const std::uint32_t half = shape_.stages / 2;
    const std::uint32_t half_back = at_.stage - half + (at_.stage < half ? shape_.stages : 0);
    return all_lanes(block_state().empty[lane_].has_passed_already(parity_, lane_ == half_back));
  }

  /// The lanes that `wait` do so for one of their own stage's barriers. Either tells that its copies have landed.
  __device__ void await(Mbarrier& barrier, bool waits) {
    waits &= stall_ == 0;
    const bool passed = warp_spin_until([&] { return barrier.has_passed(parity_, waits); });
    if (!passed) stall_ = static_cast<std::uint32_t>(Stall::free_stage);
    if (passed & waits) pending_ = 0;
  }

  RingCursor at_;
  RingShape shape_;
  std::uint32_t issued_ = 0;  // The bytes of all committed stages.
  std::uint32_t filled_ = 0;
  std::uint32_t stall_ = 0;

  // Of this lane's stage, when it was last committed.
  std::uint32_t lane_;
  std::uint32_t parity_;
  std::uint32_t pending_ = 0;  // It may not have landed.
  std::uint32_t issued_before_ = 0;
};

}  // namespace everkernel::detail
