// How the loader fills the ring.
#pragma once

#include <device/ring_stream.cuh>

namespace everkernel::detail {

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
  __device__ void reserve(std::uint32_t count) { await(block_state().empty[lane_], is_among_next(count)); }

  /// Fills and commits reserved stages, with notes of zero. It checks nothing, since the loader's
  /// instructions would then bound a GEMM or a prefill.
  template <class... Stages>
  __device__ void fill(const Stages&... stages) {
    if (stall_ != 0) return;
    if (is_among_next(sizeof...(Stages))) parity_ ^= 1, pending_ = 1, issued_before_ = issued_;
    std::uint32_t stage = uniform(at_.stage);
    if (!EVERKERNEL_BULK_COPY || is_chosen_lane()) {
      const auto take = [&](const auto& pieces) {
        block_state().note[stage] = 0;
        block_state().full[stage].take(shape_.memory(stage), pieces);
        stage = stage + 1 == shape_.stages ? 0 : stage + 1;
      };
      (take(stages), ...);
    }
    const std::uint32_t bytes = (... + (stages.count * stages.bytes));
    trace_stage(bytes);
    issued_ += bytes;
    at_.advance(shape_.stages, sizeof...(Stages));
  }

  /// Lets `job` fill stages through a RingStream. Later caps count `stage_bytes` for each.
  template <class Job>
  __device__ void stream(std::uint32_t stage_bytes, Job job) {
    if (stall_ != 0) return;
    RingStream stream(at_, shape_);
    bool went_well = true;
    const bool takes_part = !EVERKERNEL_BULK_COPY || is_chosen_lane();
    if (takes_part) went_well = job(stream);
    at_ = {uniform(takes_part ? stream.position().stage : 0), uniform(takes_part ? stream.position().lap : 0)};
    if (!all_lanes(went_well)) stall_ = static_cast<std::uint32_t>(Stall::free_stage);
    parity_ = at_.parity() ^ (lane_ >= at_.stage ? 1 : 0);
    pending_ = lane_ < shape_.stages;
    issued_before_ = issued_ - stage_bytes * (at_.stage - lane_ + (lane_ >= at_.stage ? shape_.stages : 0));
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

  __device__ int stages() const { return shape_.stages; }
  __device__ Stall stall() const { return static_cast<Stall>(stall_); }
  __device__ RingCursor position() const { return at_; }

 private:
  /// Waits until the stage is free and few enough bytes are in flight: pending loads queue ahead of hand-off traffic in
  /// L2, so a deep ring is filled a little at a time.
  __device__ void make_room(bool well_formed, std::uint32_t bytes, const CopyRules& rules) {
    if (!(well_formed & (bytes <= rules.capacity - filled_))) stall_ = static_cast<std::uint32_t>(Stall::bad_copy);
    if (rules.reserved) return;
    const std::uint32_t cap = rules.bytes_in_flight + (EVERKERNEL_BULK_COPY && runs_low() ? rules.capacity : 0);
    const bool is_next = lane_ == at_.stage, is_over = issued_ + filled_ + bytes - issued_before_ > cap;
    await((is_next ? block_state().empty : block_state().full)[lane_], is_next | ((pending_ != 0) & is_over));
  }

  /// Whether this lane's stage is.
  __device__ bool is_among_next(std::uint32_t count) const {
    if (count == 1) return lane_ == at_.stage;
    return (lane_ < shape_.stages) & (lane_ - at_.stage + (lane_ < at_.stage ? shape_.stages : 0) < count);
  }

  /// Whether less than half of the ring is taken. The compute warps are then short of weights rather than hand-offs,
  /// and this SM may use the bandwidth that those with a full ring leave. A loader that copies by itself has no
  /// register to spare for asking.
  __device__ bool runs_low() const {
    const std::uint32_t half = shape_.stages / 2;
    return is_free(at_.stage - half + (at_.stage < half ? shape_.stages : 0));
  }

  __device__ bool is_free(std::uint32_t stage) const {
    return all_lanes(block_state().empty[lane_].has_passed_already(parity_, lane_ == stage));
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
