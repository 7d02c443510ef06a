// What comes before the attention of many rows: their keys and values go to the cache, and the last tile lists their
// bands. Their queries go to the scratch, unless teams take those from qkv themselves.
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

  // A job is one warp's: a run of the heads of its rows, which share their angles.
  static constexpr int kJobRows = 32 / kVectorLanes;
  static constexpr int kAllHeads = Variant::kHeads + 2 * Variant::kKvHeads;
  static constexpr int kFirstHead = Variant::kSuitsTeams ? Variant::kHeads : 0;
  static constexpr unsigned kOwnHeads = kAllHeads - kFirstHead;
  /// So many heads ahead are on their way to L2.
  static constexpr int kAhead = 2;
  /// Whether there are registers to load the next head early, and to keep the gains. Encoding leaves none.
  static constexpr bool kHasRoom = !Variant::kCoded;
  static constexpr bool kKeepsGains = kHasRoom && Variant::kNorm;

 public:
  using Arguments = typename Variant::Arguments;
  static constexpr bool kCompiledApart = true;
  using Shared = typename Bands::Shared;

  static __device__ void run(const Arguments& arguments, StreamingTile& tile, Shared& shared) {
    const AttentionOperands& operands = arguments.operands;
    const unsigned workers = max(tile.count - 1, 1U), groups = ceil_div(operands.rows.size(), kJobRows);
    if (tile.index + 1 == tile.count) Bands::write(operands, tile, shared);
    if (tile.index >= workers) return;
    const unsigned across = min(max(kComputeWarps * workers / groups, 1U), kOwnHeads);
#pragma unroll 1
    for (unsigned job = tile.thread / 32 * workers + tile.index; job < groups * across;
         job += kComputeWarps * workers) {
      const unsigned part = job % across;
      prepare(operands, job / across * kJobRows + tile.thread % 32 / kVectorLanes,
              kFirstHead + part * kOwnHeads / across, kFirstHead + (part + 1) * kOwnHeads / across, tile.thread);
    }
  }

 private:
  static __device__ void prepare(const AttentionOperands& operands, int index, int first_head, int end_head,
                                 unsigned thread) {
    constexpr CacheLayout kLayout = Variant::layout();
    const int rows = operands.rows.size(), at = min(index, rows - 1);
    const AttentionRow row = operands.rows[at];
    const bool is_live = index < rows && row.position >= 0;
    if (!__any_sync(kAllLanes, is_live)) return;

    const float* qkv = operands.qkv.as<const float>() + kLayout.qkv_index(at, 0);
    const auto load = [&](int head) {
      return Vector(Activations<const float>(operands.qkv).from(kLayout.qkv_index(at, head)), thread, true);
    };
    const auto prefetch = [&](int head) {
      if (head < end_head)
        prefetch_to_l2(qkv + head * Variant::kHeadDim + thread % kVectorLanes * Variant::kHeadDim / kVectorLanes);
    };
    Vector next = kHasRoom ? load(first_head) : Vector();
#pragma unroll
    for (int i = 1; i < kAhead; ++i) prefetch(first_head + i);
    const int page = is_live ? Variant::page_of(operands, row) : 0;
    typename Vector::Rotation rotation(operands.frequencies, thread);
    rotation.turn_to(row.position);

    // The queries, and then the rest.
#pragma unroll 1
    for (int head = first_head; head < end_head;) {
      const bool is_query = kFirstHead == 0 && head < Variant::kHeads;
      const float sign = is_query ? query_sign(operands) : 1;
      Vector gains = kKeepsGains ? Vector::gains(operands, is_query, thread) : Vector();
      if constexpr (kKeepsGains) gains.multiply(sign);
#pragma unroll 1
      for (const int end = is_query ? min(end_head, Variant::kHeads) : end_head; head < end; ++head) {
        const bool is_value = head >= Variant::kHeads + Variant::kKvHeads;
        Vector vector = kHasRoom ? next : load(head);
        if constexpr (kHasRoom) next = load(min(head + 1, end_head - 1));
        prefetch(head + kAhead);
        if constexpr (!kKeepsGains) gains = Vector::gains(operands, is_query, thread);
        vector.prepare(is_value, gains, operands.norm_epsilon, rotation, thread);
        if constexpr (!kKeepsGains) vector.multiply(sign);

        Byte* query = operands.scratch.as<Byte>() + ScratchLayout{kLayout}.query(rows, at, head);
        const int kv_head = head - Variant::kHeads - (is_value ? Variant::kKvHeads : 0);
        const int slot = row.position % kLeafTokens;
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
  }
};

}  // namespace everkernel::detail
