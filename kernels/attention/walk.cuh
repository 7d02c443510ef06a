// One warp's way through the stages of an item whose leaves the warps take in turns.
#pragma once

#include <everkernel/streaming.cuh>

namespace everkernel::detail {

/// A turn is kStepLeaves leaves, of which the last may be past the end.
template <int kStageLeaves, int kStepLeaves>
class LeafWalk {
  // A warp may be this far from the others at a barrier, since the smallest ring has one stage more.
  static constexpr int kMostPassed = kLeastStages - 1;

 public:
  LeafWalk() = default;
  __device__ LeafWalk(int first, int end, int turn, int turns)
      : first_(first), end_(end), leaf_(first + turn * kStepLeaves), stride_(turns * kStepLeaves) {}

  /// Goes past a few stages in which this warp has no turn, at a time when it has nothing better to do.
  __device__ void pass(StreamingTile& tile) {
#pragma unroll 1
    for (int i = 0; i < kMostPassed && first_ < end_ && !has_turn(); ++i, first_ += kStageLeaves) {
      tile.release<false>(tile.acquire());
    }
  }

  /// Calls `visit(stage, place in the stage, leaf)` for each turn. If `may_stop`, it leaves the last stages to `pass`.
  template <class Visit>
  __device__ void take(StreamingTile& tile, bool may_stop, Visit visit) {
    const int needed_end = may_stop ? end_ - kMostPassed * kStageLeaves : end_;
#pragma unroll 1
    for (; leaf_ < end_ || first_ < needed_end; first_ += kStageLeaves) {
      const Stage stage = tile.acquire();
      if (!has_turn()) {
        tile.release<false>(stage);
        continue;
      }
#pragma unroll 1
      do {
        visit(stage.data, leaf_ - first_, leaf_);
        leaf_ += stride_;
      } while (has_turn());
      tile.release(stage);
    }
  }

 private:
  __device__ bool has_turn() const { return leaf_ < min(first_ + kStageLeaves, end_); }

  int first_;  // Of the next stage.
  int end_;
  int leaf_;  // Of this warp's next turn.
  int stride_;
};

}  // namespace everkernel::detail
