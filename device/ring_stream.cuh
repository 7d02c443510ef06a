// How the loader fills the ring for a stream of weights.
#pragma once

#include <device/ring.cuh>
#include <device/trace.cuh>

namespace everkernel::detail {

/// The quickest way to fill the ring, for stages that are due every half microsecond. It keeps nothing but its place,
/// since a barrier's parity tells all else. With bulk copies one lane uses it, or else a whole warp.
class RingStream {
 public:
  __device__ RingStream(RingCursor at, RingShape shape) : at_(at), shape_(shape) {}

  /// Waits until fewer than `count` stages are on their way. These waits return false if the launch is aborted.
  __device__ bool await_fewer_than(std::uint32_t count) const {
    const RingCursor oldest = before(min(count, shape_.stages));
    return await(block_state().full[oldest.stage], oldest.parity());
  }

  __device__ bool await_free() const { return await(block_state().empty[at_.stage], at_.parity() ^ 1); }
  __device__ bool is_full() const { return !block_state().empty[at_.stage].has_passed_already(at_.parity() ^ 1, true); }

  /// Whether less than half of the ring is taken.
  __device__ bool runs_low() const {
    const RingCursor middle = before(shape_.stages / 2);
    return block_state().empty[middle.stage].has_passed_already(middle.parity(), true);
  }

  /// Fills and commits a free stage, with a note of zero.
  template <class Pieces>
  __device__ void fill(const Pieces& pieces) {
    block_state().note[at_.stage] = 0;
    block_state().full[at_.stage].take(shape_.memory(at_.stage), pieces);
    if (EVERKERNEL_BULK_COPY || lane() == 0) trace_bytes(pieces.count * pieces.bytes);
    at_.advance(shape_.stages);
  }

  __device__ RingCursor position() const { return at_; }

 private:
  __device__ RingCursor before(std::uint32_t count) const {
    return at_.stage < count ? RingCursor{at_.stage + shape_.stages - count, at_.lap - 1}
                             : RingCursor{at_.stage - count, at_.lap};
  }

  static __device__ bool await(Mbarrier& barrier, std::uint32_t parity) {
    const auto has_passed = [&] { return barrier.has_passed(parity); };
    return EVERKERNEL_BULK_COPY ? spin_until(has_passed) : warp_spin_until(has_passed);
  }

  RingCursor at_;
  RingShape shape_;
};

}  // namespace everkernel::detail
