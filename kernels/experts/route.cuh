// The router's top-k. A warp takes a row, and each lane holds kEach of its logits.
#pragma once

#include <everkernel/hand_off.cuh>

#include <kernels/common/mma.cuh>
#include <kernels/experts/group.cuh>

namespace everkernel::detail {

template <int kEach>
struct ChooseExperts {
  using Arguments = RouteArguments;
  static constexpr bool kCompiledApart = true;
  static constexpr int kWarps = kStreamingThreads / 32;

  struct Shared {
    PairSorter::Shared sorter;
    std::int32_t chosen[kMostNarrowPairs];
  };

  struct Choice {
    int expert = -1;
    float gate = 0;
  };

  static __device__ void run(const Arguments& arguments, StreamingTile& tile, Shared& shared) {
    const ChoiceShape& shape = arguments.shape;
    const int lane = tile.thread % 32;
    const int rows = shape.live_rows(arguments.live_rows);
    const bool sorts = !arguments.groups.empty() && shape.rows > 1;
    PairSorter sorter(shape, arguments.groups.data(), shared.sorter, tile);
    int expert = -1;
#pragma unroll 1
    for (int row = tile.index * kWarps + tile.thread / 32; row < rows; row += tile.count * kWarps) {
      const Choice choice = arguments.uses(row) ? choose(arguments, row, tile) : Choice{};
      if (lane < shape.choices) {
        const int pair = row * shape.choices + lane;
        arguments.chosen[pair] = choice.expert;
        arguments.gates[pair] = choice.gate;
        expert = choice.expert;
        if (sorts) shared.chosen[pair] = expert;
      }
    }
    if (shape.rows == 1 && tile.thread < 32) sorter.list(expert, arguments.tally);
    if (sorts) sorter.sort(shared.chosen, rows * shape.choices, arguments.tally);
  }

  /// Lane j gets choice j.
  static __device__ Choice choose(const Arguments& arguments, int row, StreamingTile& tile) {
    const ChoiceShape& shape = arguments.shape;
    const int lane = tile.thread % 32;
    const bool is_biased = !arguments.selection_bias.empty();
    int indices[kEach];
    float biases[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int expert = min(lane + 32 * i, shape.experts - 1);
      indices[i] = row * shape.experts + expert;
      biases[i] = is_biased ? arguments.selection_bias[expert] : 0;
    }
    float logits[kEach];
    receive(logits, arguments.logits, indices, tile);
    __syncwarp();

    float scores[kEach];
    score(scores, logits, arguments, lane);
    // Scores may round to the same number where their logits differ.
    std::uint32_t ranks[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const float ranked = is_biased ? scores[i] + biases[i] : logits[i];
      ranks[i] = lane + 32 * i < shape.experts ? rank_of(__float_as_uint(ranked)) : 0;
    }

    Choice mine;
    float sum = 0;
#pragma unroll 1
    for (int choice = 0; choice < shape.choices; ++choice) {
      const Choice best = take_best(ranks, scores, lane);
      sum += best.gate;
      if (lane == choice) mine = best;
    }
    const Router& router = arguments.router;
    if (router.normalizes) mine.gate = divide(mine.gate, sum + router.epsilon);
    mine.gate *= router.scale;
    if (mine.expert >= 0 && !arguments.expert_scales.empty()) mine.gate *= arguments.expert_scales[mine.expert];
    return mine;
  }

  /// To two units of the last place. An exact division would be a call.
  static __device__ float divide(float value, float by) {
    asm("div.full.f32 %0, %0, %1;" : "+f"(value) : "f"(by));
    return value;
  }

  /// Lanes past the last expert hold its logit again.
  static __device__ void score(float (&scores)[kEach], const float (&logits)[kEach], const Arguments& arguments,
                               int lane) {
    if (arguments.router.score == RouterScore::sigmoid) {
#pragma unroll
      for (int i = 0; i < kEach; ++i) scores[i] = divide(1, 1 + expf(-logits[i]));
      return;
    }
    float most = logits[0];
#pragma unroll
    for (int i = 1; i < kEach; ++i) most = fmaxf(most, logits[i]);
    most = across_lanes<1, 16>(most, [](float a, float b) { return fmaxf(a, b); });
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      scores[i] = lane + 32 * i < arguments.shape.experts ? expf(logits[i] - most) : 0;
      sum += scores[i];
    }
    const float share = divide(1, sum_across_lanes<1, 16>(sum));
#pragma unroll
    for (int i = 0; i < kEach; ++i) scores[i] *= share;
  }

  /// The first expert of the highest rank, with its score. Its rank becomes 0.
  static __device__ Choice take_best(std::uint32_t (&ranks)[kEach], const float (&scores)[kEach], int lane) {
    std::uint32_t rank = ranks[0];
    Choice own{lane, scores[0]};
#pragma unroll
    for (int i = 1; i < kEach; ++i) {
      if (ranks[i] > rank) own = {lane + 32 * i, scores[i]};
      rank = max(rank, ranks[i]);
    }
    const bool is_highest = rank == __reduce_max_sync(0xFFFFFFFF, rank);
    const int expert = __reduce_min_sync(0xFFFFFFFF, is_highest ? own.expert : kMostExperts);
#pragma unroll
    for (int i = 0; i < kEach; ++i) ranks[i] = lane + 32 * i == expert ? 0 : ranks[i];
    return {expert, __shfl_sync(0xFFFFFFFF, own.gate, expert % 32)};
  }
};

}  // namespace everkernel::detail
