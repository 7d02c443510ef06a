// What comes before the attention of many rows: their keys and values go to the cache, their queries to the scratch,
// and the last tile lists their bands.
#pragma once

#include <kernels/attention/bands.cuh>
#include <kernels/attention/head_vector.cuh>

namespace everkernel::detail {

template <class Variant>
class AppendKv {
  using Bands = BandList<prefill_packing(Variant::layout()).band_rows()>;

  // A lane holds whole pieces, and a warp neighbouring rows, whose pieces are neighbours in the cache.
  static constexpr int kRun = Variant::kCoded && Variant::kHeadDim % 32 == 0 ? 16 : 8;
  static constexpr int kVectorLanes = power_of_two_from(ceil_div(Variant::kHeadDim / 2, kRun));
  using Vector = HeadVector<Variant, kVectorLanes, kRun>;

  // A job is one warp's: a few heads of its rows, which share their angles and are loaded together.
  static constexpr int kJobRows = 32 / kVectorLanes;
  static constexpr int kJobHeads = kRun == 16 ? 1 : 3;
  static constexpr int kAllHeads = Variant::kHeads + 2 * Variant::kKvHeads;
  static constexpr unsigned kJobsAcross = ceil_div(kAllHeads, kJobHeads);

 public:
  using Arguments = typename Variant::Arguments;
  static constexpr bool kCompiledApart = true;
  using Shared = typename Bands::Shared;

  static __device__ void run(const Arguments& arguments, StreamingTile& tile, Shared& shared) {
    const AttentionOperands& operands = arguments.operands;
    const unsigned workers = max(tile.count - 1, 1U), jobs = ceil_div(operands.rows.size(), kJobRows) * kJobsAcross;
    if (tile.index + 1 == tile.count) Bands::write(operands, tile, shared);
    if (tile.index >= workers) return;
#pragma unroll 1
    for (unsigned job = tile.thread / 32 * workers + tile.index; job < jobs; job += kComputeWarps * workers) {
      prepare(operands, job / kJobsAcross * kJobRows + tile.thread % 32 / kVectorLanes, job % kJobsAcross * kJobHeads,
              tile.thread);
    }
  }

 private:
  static __device__ void prepare(const AttentionOperands& operands, int index, int first_head, unsigned thread) {
    constexpr CacheLayout kLayout = Variant::layout();
    const int rows = operands.rows.size(), at = min(index, rows - 1);
    const AttentionRow row = operands.rows[at];
    const bool is_live = index < rows && row.position >= 0;
    if (!__any_sync(kAllLanes, is_live)) return;

    Vector vectors[kJobHeads];
#pragma unroll
    for (int i = 0; i < kJobHeads; ++i) {
      const int first = kLayout.qkv_index(at, min(first_head + i, kAllHeads - 1));
      vectors[i] = {Activations<const float>(operands.qkv).from(first), thread, true};
    }
    const int page = is_live ? Variant::page_of(operands, row) : 0;
    typename Vector::Rotation rotation(operands.frequencies, thread);
    rotation.turn_to(row.position);

#pragma unroll
    for (int i = 0; i < kJobHeads; ++i) {
      const int head = first_head + i;
      if (head >= kAllHeads) break;
      const bool is_query = head < Variant::kHeads, is_value = head >= Variant::kHeads + Variant::kKvHeads;
      Vector& vector = vectors[i];
      vector.prepare(is_value, Vector::gains(operands, is_query, thread), operands.norm_epsilon, rotation, thread);
      // The prefill looks for peaks before it scales.
      if (is_query && operands.scale < 0) vector.negate();

      Byte* query = operands.scratch.as<Byte>() + ScratchLayout{kLayout}.query(rows, at, head);
      const int kv_head = head - Variant::kHeads - (is_value ? Variant::kKvHeads : 0),
                slot = row.position % kLeafTokens;
      Byte* leaf = operands.appended.as<Byte>() + kLayout.leaf(page, kv_head, row.position);
      if (Variant::kCoded && !is_query) {
        const float scale = vector.scale(thread);
        if (is_live) vector.store_codes(leaf, is_value, slot, kPieceStride, scale, thread);
      } else if (is_live) {
        vector.store_numbers(is_query ? query : leaf + kLayout.vector(is_value, slot),
                             is_query ? kPieceBytes : kPieceStride, thread);
      }
    }
  }
};

}  // namespace everkernel::detail
