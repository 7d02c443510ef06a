// The stages of the prefill on sm_90a.
//
// A step is 128 tokens. A slab is 128 vectors in one piece of memory, which takes one stage or two neighbours. Each
// turn has a slab with the values of the step before, and one with its own keys. An empty slab, for an item's queries
// to pass through, comes before its first turn:
//
//   Q  - K  V K  V K  Q  V K  V K  V -
#pragma once

#include <kernels/attention/prefill_item.cuh>

namespace everkernel::detail {

/// A team is a warpgroup.
inline constexpr int kTeamThreads = 128;
inline constexpr int kTeamColumns = 64;

// Barriers 4 and 5 are the teams' turns, and 6 and 7 their own.
__device__ __forceinline__ void take_turn(unsigned thread) {
  asm volatile("bar.sync %0, %1;" ::"r"(4 + thread / kTeamThreads), "n"(kStreamingThreads) : "memory");
}

__device__ __forceinline__ void give_turn(unsigned thread) {
  asm volatile("bar.arrive %0, %1;" ::"r"(5 - thread / kTeamThreads), "n"(kStreamingThreads) : "memory");
}

/// wgmma reads shared memory as the copy engine does.
__device__ __forceinline__ void publish_to_team(unsigned thread) {
  fence_bulk_copies_to_shared();
  asm volatile("bar.sync %0, %1;" ::"r"(6 + thread / kTeamThreads), "n"(kTeamThreads) : "memory");
}

inline constexpr int kStepLeaves = 8;
inline constexpr int kStepTokens = kStepLeaves * kLeafTokens;

/// Which of a step's slots hold no token. Each of a team's threads looks after one.
enum class Unused { none, others, own };

template <class Variant>
class TeamStages {
  using Item = PrefillItem<Variant>;

 public:
  static constexpr int kVectorBytes = Variant::layout().pieces() * kPieceBytes;
  static constexpr int kSlabStages = kStepTokens * kVectorBytes / kStageBytes;

  /// Whether the next stage stays empty, since a slab must not go round the ring's end. In a ring of even size the
  /// first slab starts at an even stage, as all others then do.
  template <class Ring>
  static __device__ bool skips(const Ring& ring, bool may_be_first) {
    const std::uint32_t stage = ring.position().stage;
    return kSlabStages == 2 && (ring.stages() % 2 == 1 ? stage == ring.stages() - 1 : may_be_first && stage % 2 == 1);
  }

  static __device__ StageRun acquire(StreamingTile& tile, bool may_be_first = false) {
    if (skips(tile.ring(), may_be_first)) tile.release<false>(tile.acquire());
    return tile.ring().acquire_joined(kSlabStages);
  }

  /// Whether the next two slabs are there, with no stage to skip.
  static __device__ bool has_turn_come(RingReader ahead) {
    const bool has_values = !skips(ahead, false) & ahead.has_come();
    ahead.pass(kSlabStages);
    return has_values & !skips(ahead, false) & ahead.has_come();
  }

  /// The warp has just met, at a barrier or to await its products.
  static __device__ void release(StageRun slab, const StreamingTile& tile) {
    const unsigned lane = tile.thread % 32;
    block_state().empty[slab.first + lane].arrive(slab.came && lane < kSlabStages);
  }

  /// For the step from the token `first` on. Whole leaves past the end do not count, since they repeat the last.
  static __device__ Unused unused_in(const Item& item, int first, int window, unsigned thread) {
    const int begin = item.first_token(window), end = item.end_token();
    if (first >= begin && (first + kStepTokens <= end || end % kLeafTokens == 0)) return Unused::none;
    const int own = first + thread % kTeamThreads;
    return own < begin || own >= end ? Unused::own : Unused::others;
  }

  /// An unused slot may hold NaN, which a weight of zero would not remove. Both teams write the same.
  static __device__ void clear(StageRun values, Unused unused, const StreamingTile& tile) {
    constexpr int kPieces = Variant::layout().pieces();
    const unsigned slot = tile.thread % kTeamThreads;
    uint4* first = static_cast<uint4*>(tile.ring().data(values.first)) + slot / 8 * kPieces * 8 + slot % 8;
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      if (unused == Unused::own) first[piece * 8] = {};
    }
    publish_to_team(tile.thread);
  }
};

}  // namespace everkernel::detail
