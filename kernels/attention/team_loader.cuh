// The loader of the prefill on sm_90a.
#pragma once

#include <kernels/attention/team_queries.cuh>

namespace everkernel::detail {

template <class Variant>
class TeamLoader {
  using Item = PrefillItem<Variant>;
  using Stages = TeamStages<Variant>;
  static constexpr int kSlabStages = Stages::kSlabStages;

 public:
  /// The loader has waited for the append because of the cache, so it may read the bands too. Each lane
  /// looks up an item, so that short ones do not each wait for the band and the page table.
  static __device__ void load(const AttentionOperands& operands, LoadingTile& tile) {
    Step before{};
#pragma unroll 1
    for (unsigned first = tile.index;; first += 32 * tile.count) {
      const Item own = Item::at(operands, first + tile.lane * tile.count);
      const int count = __popc(__ballot_sync(kAllLanes, own.band.rows > 0));
      const auto of_lane = [&](int lane) {
        const auto from = [&](auto value) { return __shfl_sync(kAllLanes, value, lane); };
        const Band& band = own.band;
        return Item{{from(band.first_row), from(band.rows), {from(band.first.position), from(band.first.first_page)}},
                    {from(own.heads.index)}};
      };
      if (count == 0) break;
      int pages = pages_of(operands, of_lane(0), of_lane(0).first_leaf(operands.window), tile.lane);
#pragma unroll 1
      for (int lane = 0; lane < count; ++lane) {
        const Item next = of_lane(min(lane + 1, count - 1));
        const int next_pages = pages_of(operands, next, next.first_leaf(operands.window), tile.lane);
        load_item(operands, of_lane(lane), pages, before, tile);
        pages = next_pages;
      }
      if (count < 32) break;
    }
    if (before.leaves == 0) return;
    load_turn(half_of(operands, before, true), nothing(), tile.ring());
  }

 private:
  struct Step {
    std::uint32_t number;  // The first lanes have those of its leaves. Any past the item's end repeat the last.
    int leaves;            // All or none, since a branch between two copies costs more than a copy.
    bool rereads;
  };

  /// Those of a step's leaves, in the first lanes.
  static __device__ int pages_of(const AttentionOperands& operands, const Item& item, int first_leaf, unsigned lane) {
    const int leaf = min(first_leaf + static_cast<int>(lane % kStepLeaves), item.end_leaf() - 1);
    return Variant::page_of(operands, {leaf * kLeafTokens, item.band.first.first_page});
  }

  static __device__ void load_item(const AttentionOperands& operands, const Item& item, int pages, Step& before,
                                   LoadingTile& tile) {
    TeamQueries<Variant>::prefetch(operands, item, tile.lane);
    load_slab(nothing(), true, tile.ring());
    const int end = item.end_leaf();
#pragma unroll 1
    for (int leaf = item.first_leaf(operands.window); leaf < end; leaf += kStepLeaves) {
      const int own = min(leaf + static_cast<int>(tile.lane), end - 1);
      const Step step{Variant::layout().leaf_number(pages, item.heads.kv_head(), own * kLeafTokens), kStepLeaves,
                      item.band.rows > 1};
      const auto values = half_of(operands, before, true);
      const auto keys = half_of(operands, step, false);
      pages = pages_of(operands, item, leaf + kStepLeaves, tile.lane);
      load_turn(values, keys, tile.ring());
      before = step;
    }
  }

  static __device__ auto half_of(const AttentionOperands& operands, Step step, bool is_value) {
    constexpr CacheLayout kLayout = Variant::layout();
    const Byte* halves = operands.cache.as<const Byte>() + (is_value ? kLayout.half_bytes() : 0);
    std::uint32_t numbers[kStepLeaves];
#pragma unroll
    for (int i = 0; i < kStepLeaves; ++i) numbers[i] = __shfl_sync(kAllLanes, step.number, i);
    const auto leaf_at = [=](int i) { return halves + std::size_t{numbers[i]} * Variant::layout().leaf_bytes(); };
    return pieces<kStepLeaves>(leaf_at, step.leaves > 0 ? kStepLeaves : 0, kLayout.half_bytes(), step.rereads);
  }

  template <class Values, class Keys>
  static __device__ void load_turn(const Values& values, const Keys& keys, RingWriter& ring) {
    if (kSlabStages == 2 && ring.stages() % 2 == 1) {
      load_slab(values, false, ring);
      load_slab(keys, false, ring);
      return;
    }
    ring.reserve(2 * kSlabStages);
    if constexpr (kSlabStages == 1) ring.fill(values, keys);
    if constexpr (kSlabStages == 2) ring.fill(values, nothing(), keys, nothing());
  }

  static __device__ auto nothing() {
    return pieces<1>([](int) -> const Byte* { return nullptr; }, 0, 0, false);
  }

  /// All of it counts as its first stage's.
  template <class Pieces>
  static __device__ void load_slab(const Pieces& content, bool may_be_first, RingWriter& ring) {
    if (Stages::skips(ring, may_be_first)) {
      ring.reserve(1);
      ring.fill(nothing());
    }
    ring.reserve(kSlabStages);
    if constexpr (kSlabStages == 1) ring.fill(content);
    if constexpr (kSlabStages == 2) ring.fill(content, nothing());
  }
};

}  // namespace everkernel::detail
