// The loader of the narrow and the medium GEMM. Their `Stages` name what each stage is to hold.
#pragma once

#include <everkernel/streaming.cuh>

namespace everkernel::detail {

/// While the compute warps wait for another task the ring fills, and memory would then stand idle. So L2 takes in the
/// stages that follow, at the memory's own pace, from then until the loader has caught up with them.
template <class Stages>
class Lookahead {
 public:
  __device__ explicit Lookahead(const Stages& stages) : ahead_(stages) {}

  /// Returns when the ring has room for `next`, or L2 has been asked for enough.
  __device__ void work_ahead_of(const Stages& next, const RingWriter& ring) {
    if (lead_ == 0) ahead_ = next;
    while (lead_ < kMostLead && !ahead_.has_ended()) {
      const bool is_full = !ring.has_free_stage();
      if (!is_full && lead_ == 0) return;
      if (all_lanes(now_cycles() - asked_at_ >= cycles_for(ahead_.piece_bytes()))) ask();
      if (!is_full) return;
    }
  }

  __device__ void note_copy() { lead_ = max(lead_ - 1, 0); }

 private:
  static constexpr int kMostLead = 12;

  /// The cap on bytes in flight is what memory gives an SM in about 2560 cycles.
  static __device__ std::uint32_t cycles_for(std::uint32_t bytes) {
    return bytes * (2560 * 1024 / kDefaultBytesInFlight) / 1024;
  }

  __device__ void ask() {
    if (is_chosen_lane()) prefetch_to_l2(ahead_.piece(0), ahead_.piece_bytes());
    asked_at_ = now_cycles();
    ahead_.advance();
    ++lead_;
  }

  Stages ahead_;
  int lead_ = 0;
  std::uint32_t asked_at_ = now_cycles() - cycles_for(kStageBytes);
};

/// `bonus` more bytes may be in flight while the ring runs low.
template <bool kLooksAhead, class Stages>
__device__ __forceinline__ void load_stages(Stages next, std::uint32_t bonus, LoadingTile& tile) {
  static_assert(!kLooksAhead || Stages::kPieces == 1);
  Lookahead<Stages> lookahead(next);
  RingWriter& ring = tile.ring();
#pragma unroll 1
  for (int empty_stages = 0; empty_stages > 0 || !next.has_ended();) {
    if (EVERKERNEL_BULK_COPY && kLooksAhead) lookahead.work_ahead_of(next, ring);
    const int count = empty_stages > 0 ? 0 : next.pieces();
    ring.reserve_under_cap(count * next.piece_bytes(), count > 0 ? tile.bytes_in_flight : 1 << 30, bonus);
    ring.fill(
        pieces<Stages::kPieces>([&](int index) { return next.piece(index); }, count, next.piece_bytes(), tile.rereads));
    if (empty_stages > 0) {
      --empty_stages;
    } else {
      lookahead.note_copy();
      empty_stages = next.advance();
    }
  }
}

}  // namespace everkernel::detail
