// A team's queries, on their way from qkv to where wgmma reads them.
#pragma once

#include <kernels/attention/head_vector.cuh>
#include <kernels/attention/team_stages.cuh>

namespace everkernel::detail {

/// All of them in shared memory would cost the ring a stage, so the last block stays in registers.
template <class Variant>
class TeamQueries {
  using Item = PrefillItem<Variant>;
  static constexpr int kVectorBytes = TeamStages<Variant>::kVectorBytes;

  // A lane has two pieces of each of some neighbouring columns.
  static constexpr int kVectorLanes = Variant::kBlocks;
  static constexpr int kLaneColumns = 16 * kVectorLanes / 32;
  using Vector = HeadVector<Variant, kVectorLanes, 8>;

 public:
  static constexpr int kParkedBlocks = Variant::kBlocks - 1;
  /// Squares of 8 columns by one piece.
  using Parked = uint4[kTeamColumns / 8][2 * kParkedBlocks][8];

  /// For the loader's warp.
  static __device__ void prefetch(const AttentionOperands& operands, const Item& item, unsigned lane) {
#pragma unroll 1
    for (int column = lane; column < item.columns(); column += 32) {
      const float* query = operands.qkv.as<const float>() + item.qkv_index(column);
#pragma unroll
      for (int dimension = 0; dimension < Variant::kHeadDim; dimension += 16) prefetch_to_l2(query + dimension);
    }
  }

  /// They pass through an empty slab. The team must then fence and meet.
  __device__ void take(const AttentionOperands& operands, const Item& item, void* slab, unsigned thread,
                       Parked& parked) {
    prepare(operands, item, static_cast<Byte*>(slab), thread);
    __syncwarp();
    const unsigned lane = thread % 32, column = thread % kTeamThreads / 32 * 16 + lane % 16;
    const Byte* vector = static_cast<const Byte*>(slab) + (thread / 32 * 16 + lane % 16) * kVectorBytes;
    // On a diagonal, which keeps both sides in different banks.
#pragma unroll
    for (unsigned i = 0; i < Variant::kBlocks; ++i) {
      const unsigned piece = i / 4 * 8 + (lane + lane / 16 * 4 + i % 4) % 8;
      if (piece < 2 * kParkedBlocks)
        parked[column / 8][piece][column % 8] = reinterpret_cast<const uint4*>(vector)[piece];
    }
    held_ = load_matrices<4, false>(shared_address(vector) + (2 * kParkedBlocks + lane / 16) * kPieceBytes);
  }

  /// ptxas gives away the registers of an operand that only wgmma reads, even if the loop's next round needs it. So
  /// each round makes a copy, with a zero that the compiler cannot see through.
  __device__ uint4 held(std::uint32_t zero) const {
    return {held_.x ^ zero, held_.y ^ zero, held_.z ^ zero, held_.w ^ zero};
  }

 private:
  /// Normalises and rotates a warp's sixteen columns, and stores them one after the other.
  static __device__ void prepare(const AttentionOperands& operands, const Item& item, Byte* slab, unsigned thread) {
    constexpr bool kIsOneRow = Item::kBundleHeads % kLaneColumns == 0;
    const unsigned first = thread / kVectorLanes * kLaneColumns;
    const auto load = [&](int i) {
      return Vector(Activations<const float>(operands.qkv).from(item.qkv_index(first + i)), thread, true);
    };
    Vector next = load(0);
    typename Vector::Rotation rotation(operands.frequencies, thread);
    Vector gains = Vector::gains(operands, true, thread);
    if constexpr (kIsOneRow) rotation.turn_to(item.position(first));
    const float sign = query_sign(operands);
    if constexpr (Variant::kNorm) gains.multiply(sign);
#pragma unroll 1
    for (int i = 0; i < kLaneColumns; ++i) {
      Vector vector = next;
      if (i + 1 < kLaneColumns) next = load(i + 1);
      if constexpr (!kIsOneRow) rotation.turn_to(item.position(first + i));
      vector.prepare(false, gains, operands.norm_epsilon, rotation, thread);
      if constexpr (!Variant::kNorm) vector.multiply(sign);
      vector.store_numbers(slab + (first + i) * kVectorBytes, kPieceBytes, thread);
    }
  }

  uint4 held_{};
};

}  // namespace everkernel::detail
