// The order in which the medium GEMM's weights come.
//
// A tile's strips go in groups of four or eight, and a group in chunks of columns. A piece is one strip of one chunk,
// and a stage has as many pieces of a chunk as fit. Empty stages follow each group, for the warps to add up their sums
// in.
#pragma once

#include <everkernel/streaming.cuh>

#include <kernels/gemm/arguments.hpp>

namespace everkernel::detail {

/// So many patches, with the sums of every warp, fill a stage.
inline constexpr int kStagePatches = kStageBytes / (kStreamingThreads * sizeof(float4));

/// As many as the registers have sums for, when a strip has `patches` patches.
__device__ constexpr int group_strips(int patches) { return smaller(8, 16 / patches); }

/// A warp takes one unit of each piece.
template <class Format, int kPatches>
class MediumStages {
 public:
  static constexpr int kGroupStrips = group_strips(kPatches);
  static constexpr int kChunkUnits = kComputeWarps;
  static constexpr int kPieces = kStageBytes / (kChunkUnits * Format::kUnitSteps * 32 * Format::kCodeBits);
  static constexpr int kCapacity = kPieces * kChunkUnits * Format::kMostUnitBytes;

  template <class Matrix>
  __device__ MediumStages(const Matrix& matrix, int units, Range strips)
      : group_(matrix.unit(units * strips.begin)),
        unit_bytes_(matrix.unit_bytes),
        units_(units),
        strips_left_(strips.end - strips.begin) {}

  __device__ bool has_ended() const { return strips_left_ <= 0; }
  __device__ int pieces() const { return min(kPieces, members() - member_); }
  __device__ std::uint32_t piece_bytes() const { return min(kChunkUnits, units_ - unit_) * unit_bytes_; }
  __device__ std::size_t strip_bytes() const { return std::size_t{unit_bytes_} * units_; }
  /// From the start of this group.
  __device__ std::size_t bytes_left() const { return strip_bytes() * strips_left_; }
  __device__ const char* piece(int index) const {
    return group_ + std::size_t{unit_bytes_} * ((member_ + index) * units_ + unit_);
  }

  /// Goes to the next stage. Returns the empty stages that come before it.
  __device__ int advance() {
    const int strips = members();
    member_ += kPieces;
    if (member_ < strips) return 0;
    member_ = 0;
    unit_ += kChunkUnits;
    if (unit_ < units_) return 0;
    unit_ = 0;
    group_ += kGroupStrips * strip_bytes();
    strips_left_ -= kGroupStrips;
    return ceil_div(strips * kPatches, kStagePatches);
  }

 private:
  __device__ int members() const { return min(kGroupStrips, strips_left_); }

  const char* group_;
  std::uint32_t unit_bytes_;
  int units_;
  int strips_left_;
  int member_ = 0;
  int unit_ = 0;
};

}  // namespace everkernel::detail
