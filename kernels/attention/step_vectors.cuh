// What an item takes from qkv, in shared memory: its queries, and a fresh leaf of its sequence's new keys and values.
#pragma once

#include <kernels/attention/head_vector.cuh>
#include <kernels/attention/items.cuh>
#include <kernels/attention/leaves.cuh>

namespace everkernel::detail {

/// Slot i of the fresh leaf is row `first_fresh + i`.
template <class Variant, bool kOneRow>
class StepVectors {
  using Plan = DecodePlan<Variant, kOneRow>;
  using Item = typename Plan::Item;
  static constexpr int kBlocks = Variant::kBlocks;

  // One spare piece keeps a vector's pieces in different banks. For a single row, the unused slots overlap the first.
  static constexpr int kFreshStride = kPieceBytes + (kOneRow ? 0 : kPieceStride);
  static constexpr int kQueryStride = (larger(8, power_of_two_from(Plan::kMostColumns)) + 1) * kPieceBytes;

  // A vector gets as many lanes as still let the usual item be loaded at once, or more if registers would run short.
  static constexpr int kUsualVectors = kOneRow ? power_of_two_from(Plan::kBundleHeads + 2) : 32;

 public:
  static constexpr int kVectorLanes =
      smaller(32, larger(kStreamingThreads / kUsualVectors, power_of_two_from(2 * kBlocks)));
  using Vector = HeadVector<Variant, kVectorLanes, ceil_div(Variant::kHeadDim / 2, kVectorLanes)>;

  /// Takes the item's queries, and the keys and values of these `slots`. All threads call `meanwhile` once the first
  /// loads are on their way; it returns whether the vectors are wanted after all.
  template <class Meanwhile>
  __device__ void prepare(const AttentionOperands& operands, const Item& item, int first_fresh, std::uint32_t slots,
                          StreamingTile& tile, Meanwhile meanwhile) {
    constexpr CacheLayout kLayout = Variant::layout();
    constexpr int kAtOnce = kStreamingThreads / kVectorLanes;
    const int count = item.columns() + 2 * min(32 - __clz(slots), kLeafTokens);
#pragma unroll 1
    for (int first = 0; first < (kOneRow && kUsualVectors <= kAtOnce ? 1 : count); first += kAtOnce) {
      const int index = min(first + static_cast<int>(tile.thread / kVectorLanes), count - 1);
      const bool is_query = index < item.columns(), is_value = !is_query && (index - item.columns()) % 2 != 0;
      const int slot = kOneRow || is_query ? 0 : (index - item.columns()) >> 1;
      // A slot in between may be that of an unused row, whose values never come.
      const int row = is_query ? item.row_of(index) : first_fresh + ((slots >> slot & 1) != 0 ? slot : 0);
      const int head = is_query ? item.bundle.first_head() + min(index % Plan::kBundleHeads, item.bundle.heads() - 1)
                                : Variant::kHeads + (is_value ? Variant::kKvHeads : 0) + item.bundle.kv_head();

      typename Vector::Rotation rotation(operands.frequencies, tile.thread);
      const Vector gains = Vector::gains(operands, is_query, tile.thread);
      const int at = kLayout.qkv_index(row, head);
      const bool warp_has_any = first + static_cast<int>(tile.thread / 32 * (32 / kVectorLanes)) < count;
      Vector vector{};
      if (!operands.qkv.polled()) {
        vector = {Activations<const float>(operands.qkv).from(at), tile.thread};
      } else if (warp_has_any && (!kOneRow || item.split == 0)) {
        // A single row's other splits are mostly idle, and their polls would only get in the way.
        vector.start_polling(&operands.qkv[at], tile.thread);
      }
      if ((first == 0 && !meanwhile()) || !warp_has_any) return;

      rotation.turn_to(Plan::of_row(item.depth, row));
      if (operands.qkv.polled()) vector.await(&operands.qkv[at], tile);
      vector.prepare(is_value, gains, operands.norm_epsilon, rotation, tile.thread);

      if constexpr (Variant::kCoded) {
        const float scale = vector.scale(tile.thread);
        if (is_query) vector.store_numbers(queries_ + index * kPieceBytes, kQueryStride, tile.thread);
        if (!is_query) vector.store_codes(fresh_, is_value, slot, kFreshStride, scale, tile.thread);
      } else {
        vector.store_numbers(
            is_query ? queries_ + index * kPieceBytes : fresh_ + kLayout.vector(is_value, slot, kFreshStride),
            is_query ? kQueryStride : kFreshStride, tile.thread);
      }
    }
  }

  /// This lane's B operands for eight columns.
  __device__ void load_queries(int first_column, int lane, uint2 (&queries)[kBlocks]) const {
    const Byte* own = queries_ + first_column * kPieceBytes + lane * 4;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      queries[block] = {*reinterpret_cast<const std::uint32_t*>(own + 2 * block * kQueryStride),
                        *reinterpret_cast<const std::uint32_t*>(own + (2 * block + 1) * kQueryStride)};
    }
  }

  __device__ Leaf<Variant, kFreshStride> fresh_leaf(unsigned lane) const { return {fresh_, lane}; }

  /// Whether this warp is to call `append`.
  static __device__ bool appends(const Item& item, int warp) {
    return item.split == 0 && item.bundle.index % item.bundle.kPerKvHead == 0 && place_of(warp) < item.rows;
  }

  /// Copies the band's rows from the fresh leaf to the cache, a warp to a row. `page` is that of this lane's row.
  __device__ void append(const AttentionOperands& operands, const Item& item, int first_fresh, int page,
                         unsigned thread) const {
    constexpr CacheLayout kLayout = Variant::layout();
    const int lane = thread % 32, first_row = kOneRow ? 0 : item.first_row + place_of(thread / 32);
#pragma unroll 1
    for (int row = first_row; row < item.first_row + item.rows; row += kComputeWarps) {
      if (row < first_fresh || row >= first_fresh + kLeafTokens) continue;
      const unsigned position = item.first.position + row - item.first_row;
      const int slot = position % kLeafTokens, fresh_slot = row - first_fresh;
      Byte* leaf =
          operands.appended.as<Byte>() + kLayout.leaf(Plan::of_row(page, row), item.bundle.kv_head(), position);
#pragma unroll 1
      for (int piece = lane; piece < 2 * kLayout.pieces(); piece += 32) {
        // The keys of the leaf's other eight tokens lie between a key and its value.
        const int place = piece < kLayout.pieces() ? piece : piece + kLayout.pieces();
        *reinterpret_cast<uint4*>(leaf + kLayout.vector(false, slot) + place * kPieceStride) =
            *reinterpret_cast<const uint4*>(fresh_ + kLayout.vector(false, fresh_slot, kFreshStride) +
                                            place * kFreshStride);
      }
      if (Variant::kCoded && lane < 2) {
        *reinterpret_cast<float*>(leaf + kLayout.scale(lane, slot)) =
            *reinterpret_cast<const float*>(fresh_ + kLayout.scale(lane, fresh_slot, kFreshStride));
      }
    }
  }

 private:
  /// The last warps have the fewest leaves.
  static __device__ int place_of(int warp) { return kComputeWarps - 1 - warp; }

  alignas(16) Byte queries_[2 * kBlocks * kQueryStride];
  alignas(16) Byte fresh_[Variant::layout().leaf_bytes(kFreshStride) + kPieceStride];
};

}  // namespace everkernel::detail
