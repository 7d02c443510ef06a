// Sorts pairs by their expert, on one SM: a count, a scan and a scatter.
#pragma once

#include <everkernel/streaming.cuh>

#include <device/protocol/atomics.hpp>
#include <kernels/experts/arguments.hpp>

namespace everkernel::detail {

class PairSorter {
 public:
  struct Shared {
    int places[kMostExperts];  // How many pairs each expert has, and later where its next one goes.
  };

  __device__ PairSorter(const ChoiceShape& shape, std::int32_t* groups, Shared& shared, StreamingTile& tile)
      : shape_(shape), groups_{groups, shape.pairs()}, places_(shared.places), tile_(tile) {}

  /// Only the first `live` of `chosen` count. It begins with a barrier.
  __device__ void sort(const std::int32_t* chosen, int live, const InOut<std::uint64_t>& tally) {
    for (int expert = tile_.thread; expert < shape_.experts; expert += kStreamingThreads) places_[expert] = 0;
    tile_.sync();
    for_each_pair(chosen, live, [&](int pair, int expert) {
      groups_.experts()[pair] = expert;
      if (expert >= 0) atomicAdd(&places_[expert], 1);
    });
    tile_.sync();
    if (tile_.thread < 32) make_groups(tally);
    tile_.sync();
    for_each_pair(chosen, live, [&](int pair, int expert) {
      if (expert >= 0) groups_.sorted_pairs()[atomicAdd(&places_[expert], 1)] = pair;
    });
  }

  /// For a single row, whose experts differ and so need no sorting. Each lane of the first warp has one choice or -1,
  /// and none follows a -1.
  __device__ void list(int expert, const InOut<std::uint64_t>& tally) const {
    const int pair = tile_.thread, count = __popc(__ballot_sync(0xFFFFFFFF, expert >= 0));
    if (pair >= shape_.choices) return;
    groups_.experts()[pair] = expert;
    groups_.sorted_pairs()[pair] = pair;
    groups_.set_group(pair, {expert, pair, 1});
    if (pair == 0) finish(count, count, count, tally);
  }

 private:
  __device__ void finish(int groups, int pairs, int experts, const InOut<std::uint64_t>& tally) const {
    groups_.count() = groups;
    groups_.sorted_count() = pairs;
    const std::size_t rows = pairs / shape_.choices;
    if (rows == 0 || 2 * rows > tally.size()) return;
    add_relaxed(tally[2 * rows - 2], std::uint64_t{1});
    add_relaxed(tally[2 * rows - 1], static_cast<std::uint64_t>(experts));
  }

  template <class Visit>
  __device__ void for_each_pair(const std::int32_t* chosen, int live, Visit visit) const {
    constexpr int kBatch = 4;
#pragma unroll 1
    for (int first = tile_.thread; first < live; first += kBatch * kStreamingThreads) {
      int experts[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) experts[i] = chosen[min(first + i * kStreamingThreads, live - 1)];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int pair = first + i * kStreamingThreads;
        if (pair < live) visit(pair, experts[i] >= 0 && experts[i] < shape_.experts ? experts[i] : -1);
      }
    }
  }

  __device__ int sum_of_lanes_before(int value) const {
    int sum = value;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int other = __shfl_up_sync(0xFFFFFFFF, sum, distance);
      if (static_cast<int>(tile_.thread) >= distance) sum += other;
    }
    return sum - value;
  }

  /// Each lane of the first warp takes a run of experts.
  __device__ void make_groups(const InOut<std::uint64_t>& tally) const {
    const int each = ceil_div(shape_.experts, 32);
    const int begin = tile_.thread * each;
    const int end = min(begin + each, shape_.experts);
    const int most = most_group_pairs(shape_.rows);
    int pairs = 0;
    int groups = 0;
    int used = 0;
#pragma unroll 1
    for (int expert = begin; expert < end; ++expert) {
      const int count = places_[expert];
      pairs += count;
      groups += most == kNarrowRows ? ceil_div(count, kNarrowRows) : ceil_div(count, kWideGroupPairs);
      used += count > 0 ? 1 : 0;
    }
    int place = sum_of_lanes_before(pairs);
    int group = sum_of_lanes_before(groups);
    used = __reduce_add_sync(0xFFFFFFFF, used);
#pragma unroll 1
    for (int expert = begin; expert < end; ++expert) {
      const int count = places_[expert];
      places_[expert] = place;
#pragma unroll 1
      for (int first = 0; first < count; first += most) {
        groups_.set_group(group++, {expert, place + first, min(most, count - first)});
      }
      place += count;
    }
    if (tile_.thread == 31) finish(group, place, used, tally);
  }

  const ChoiceShape& shape_;
  Groups<std::int32_t> groups_;
  int* places_;
  StreamingTile& tile_;
};

struct GroupChoices {
  using Arguments = GroupArguments;
  using Shared = PairSorter::Shared;
  static constexpr bool kCompiledApart = true;

  static __device__ void run(const Arguments& arguments, StreamingTile& tile, Shared& shared) {
    const ChoiceShape& shape = arguments.shape;
    PairSorter(shape, arguments.groups.data(), shared, tile)
        .sort(arguments.chosen.data(), shape.live_rows(arguments.live_rows) * shape.choices, arguments.tally);
  }
};

}  // namespace everkernel::detail
