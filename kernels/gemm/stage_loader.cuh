// The loader of the narrow and the medium GEMM. Their `Stages` name what each stage is to hold.
#pragma once

#include <everkernel/streaming.cuh>

#include <kernels/common/fragment.hpp>

namespace everkernel::detail {

/// While the compute warps wait for another task the ring fills, and memory would then stand idle. So L2 takes in the
/// stages that follow, at the memory's own pace.
template <class Stages>
class Lookahead {
 public:
  __device__ explicit Lookahead(const Stages& stages) : ahead_(stages) {}

  /// Returns when the ring has room for `next`, or L2 has been asked for enough.
  __device__ void work_ahead_of(const Stages& next, const RingStream& ring) {
    if (ring.is_full()) {
      if (lead_ == 0) ahead_ = next;
      while (lead_ < kMostLead && !ahead_.has_ended() && ring.is_full()) {
        if (static_cast<std::int32_t>(now_cycles() - due_) >= 0) {
          ask();
        } else {
          // Spinning would slow the compute warps that share this one's scheduler.
          __nanosleep(100);
        }
      }
    }
    lead_ = max(lead_ - 1, 0);
  }

 private:
  static constexpr int kMostLead = 12;

  __device__ void ask() {
    prefetch_to_l2(ahead_.piece(0), ahead_.piece_bytes());
    // The cap on bytes in flight is what memory gives an SM in about 2300 cycles.
    due_ = now_cycles() + ahead_.piece_bytes() * (2304 * 1024 / kDefaultBytesInFlight) / 1024;
    ahead_.advance();
    ++lead_;
  }

  Stages ahead_;
  int lead_ = 0;
  std::uint32_t due_ = now_cycles();
};

/// So many `halves` of the usual cap on bytes in flight, in stages of 16 KiB.
__device__ constexpr int stages_in_flight(int halves) {
  return larger(2, (halves * kDefaultBytesInFlight / 2 + kStageBytes / 2) / kStageBytes);
}

/// At most `in_flight` stages are on their way, or with `has_bonus` one more while the ring runs low.
template <bool kLooksAhead, class Stages>
__device__ __forceinline__ void load_stages(Stages next, std::uint32_t in_flight, bool has_bonus, LoadingTile& tile) {
  static_assert(!kLooksAhead || Stages::kPieces == 1);
  tile.ring().stream(next.pieces() * next.piece_bytes(), [&](RingStream& ring) {
    Lookahead<Stages> lookahead(next);
    const auto piece_at = [&](int index) { return next.piece(index); };
#pragma unroll 1
    while (!next.has_ended()) {
      if (EVERKERNEL_BULK_COPY && kLooksAhead) lookahead.work_ahead_of(next, ring);
      if (!ring.await_free()) return false;
      if (!ring.await_fewer_than(in_flight + (EVERKERNEL_BULK_COPY && has_bonus && ring.runs_low() ? 1 : 0)))
        return false;
      ring.fill(pieces<Stages::kPieces>(piece_at, next.pieces(), next.piece_bytes(), tile.rereads));
#pragma unroll 1
      for (int empty_stages = next.advance(); empty_stages > 0; --empty_stages) {
        if (!ring.await_free()) return false;
        ring.fill(pieces<1>(piece_at, 0, 0, false));
      }
    }
    return true;
  });
}

}  // namespace everkernel::detail
