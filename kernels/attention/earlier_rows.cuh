// The keys and values that a row would find in the cache, if the rows before it in its step had had steps of their own.
#pragma once

#include <kernels/attention/step_vectors.cuh>
#include <kernels/draft/cycle.hpp>

namespace everkernel::detail {

/// It lies in shared memory. A group of lanes makes each row's vectors, with the operations of that row's own task.
template <class Variant>
class EarlierRows {
  using Vector = typename StepVectors<Variant, true>::Vector;
  static constexpr int kVectorLanes = StepVectors<Variant, true>::kVectorLanes;
  static constexpr int kRows = kMatchedRows;
  static_assert(2 * kRows == kLeafTokens);

 public:
  /// Notes which rows of the `step` come before `row` in its sequence. A barrier must follow.
  __device__ void find(const AttentionOperands& step, int row, unsigned thread) {
    if (thread >= kRows) return;
    const AttentionRow own = step.rows[row], other = step.rows[thread < step.rows.size() ? thread : row];
    const bool is_earlier = other.first_page == own.first_page && other.position < own.position;
    positions_[thread] = is_earlier ? other.position : -1;
    if (thread == 0) later_row_ = row;
  }

  /// Makes those that lie in the `range`. A barrier must follow.
  __device__ void prepare(const AttentionOperands& operands, int kv_head, const TokenRange& range,
                          StreamingTile& tile) {
    const unsigned group = tile.thread / kVectorLanes;
    const int leaf = group < kRows ? positions_[group] >> 4 : -1;
    const bool is_needed = leaf >= range.first_leaf && leaf < range.end_leaf;
    const std::uint32_t needed = __ballot_sync(kAllLanes, is_needed);
    if (needed == 0) return;
    // The warp's other groups repeat a row, since the values of an unused one never come.
    const int row = is_needed ? group : (tile.thread / 32 * 32 + __ffs(needed) - 1) / kVectorLanes;

    // `operands` are those of the later row.
    const auto index_of = [&](bool is_value) {
      return Variant::layout().qkv_index(row - later_row_,
                                         Variant::kHeads + (is_value ? Variant::kKvHeads : 0) + kv_head);
    };
    Vector vectors[2] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (operands.qkv.polled()) {
        vectors[i].start_polling(operands.qkv.data() + index_of(i == 1), tile.thread);
      } else {
        vectors[i] = {Activations<const float>(operands.qkv).from(index_of(i == 1)), tile.thread};
      }
    }
    typename Vector::Rotation rotation(operands.frequencies, tile.thread);
    const Vector gains = Vector::gains(operands, false, tile.thread);
    rotation.turn_to(positions_[row]);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (operands.qkv.polled()) vectors[i].await(operands.qkv.data() + index_of(i == 1), tile);
      vectors[i].prepare(i == 1, gains, operands.norm_epsilon, rotation, tile.thread);
      const unsigned slot = i * kRows + row;
      if constexpr (Variant::kCoded) {
        vectors[i].store_codes(vectors_, false, slot, kPieceStride, vectors[i].scale(tile.thread), tile.thread);
      } else {
        vectors[i].store_numbers(vectors_ + Variant::layout().vector(false, slot), kPieceStride, tile.thread);
      }
    }
  }

  /// A warp puts them in the place of what the cache had, in the leaf of this `number`.
  __device__ void mend(Byte* leaf, int number, unsigned lane) const {
    constexpr CacheLayout kLayout = Variant::layout();
    const unsigned row = lane % kRows;
    const int position = positions_[row];
    const bool is_here = position >> 4 == number;
    if (!__any_sync(kAllLanes, is_here)) return;
    const unsigned slot = position % kLeafTokens;
#pragma unroll 4
    for (unsigned at = lane / kRows; at < 2 * kLayout.pieces() && is_here; at += 32 / kRows) {
      const bool is_value = at >= kLayout.pieces();
      *reinterpret_cast<uint4*>(leaf + kLayout.vector(is_value, slot) + at % kLayout.pieces() * kPieceStride) =
          *reinterpret_cast<const uint4*>(vectors_ + kLayout.vector(false, row) + at * kPieceStride);
    }
    if (Variant::kCoded && is_here && lane < 2 * kRows) {
      *reinterpret_cast<float*>(leaf + kLayout.scale(lane >= kRows, slot)) =
          *reinterpret_cast<const float*>(vectors_ + kLayout.scale(false, lane));
    }
    __syncwarp();
  }

 private:
  // The rows' keys and then their values, where a leaf has its keys.
  alignas(16) Byte vectors_[Variant::kCoded ? Variant::layout().leaf_bytes() : Variant::layout().half_bytes()];
  int later_row_;
  int positions_[kRows];  // Negative for the other rows.
};

}  // namespace everkernel::detail
