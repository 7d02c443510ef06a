// The prefill on sm_90a. Each team has 64 of an item's columns. In its turn it multiplies the values of the step before
// and the keys of this one, and while the other team does so, it works out the weights. The steps of all of a tile's
// items form one chain, so the first turn's values and the last one's keys are multiplied in vain.
#pragma once

#include <kernels/attention/flash.cuh>
#include <kernels/attention/team_loader.cuh>
#include <kernels/attention/team_products.cuh>

#if EVERKERNEL_SM90A
namespace everkernel::detail {

template <class Variant>
class TeamPrefill {
  using Item = PrefillItem<Variant>;
  using Stages = TeamStages<Variant>;
  using Queries = TeamQueries<Variant>;
  using Products = TeamProducts<Variant>;
  using Softmax = FlashSoftmax<Variant, kStepLeaves, Variant::kBlocks>;
  using Scores = typename Softmax::Scores;

  /// So many items are looked up at once, while the last of those before is still in use.
  static constexpr unsigned kListed = 16;
  /// The weights of so many leaves are worked out while the other leaves' values of the step before are multiplied.
  /// With heads of 64 that gains nothing.
  static constexpr int kEarlyLeaves = Variant::kBlocks == 8 ? 2 : kStepLeaves;

 public:
  using Arguments = typename Variant::Arguments;
  static constexpr bool kMoreRegisters = true;

  /// The products leave no registers for the rest.
  struct Shared {
    typename Queries::Parked queries[2];
    Item items[2 * kListed];
    TileNumber tile;

    __device__ Item& item(unsigned number) { return items[number % (2 * kListed)]; }
  };

  static __device__ void load(const Arguments& arguments, LoadingTile& tile) {
    TeamLoader<Variant>::load(arguments.operands, tile);
  }

  static __device__ void run(const Arguments& arguments, StreamingTile& tile, Shared& shared) {
    if (tile.thread == 0) shared.tile = {tile.index, tile.count};
    if (tile.thread >= kTeamThreads) give_turn(tile.thread);
    Team team{arguments, tile, shared, {arguments, tile.thread % 32}};
#pragma unroll 1
    while (team.take_any_step()) team.take_inner_steps();
    if (tile.thread < kTeamThreads) take_turn(tile.thread);
  }

 private:
  /// What a team carries from one step to the next.
  struct Team {
    const Arguments& arguments;
    StreamingTile& tile;
    Shared& shared;
    Softmax softmax;
    Queries queries{};
    typename Softmax::Weights weights{};
    int number = -1;    // Of the item.
    int token = 0;      // The next step's first.
    int inner_end = 0;  // The steps before this token are inner ones.

    /// It may be an item's first, or need a mask. Returns false if the last item has ended instead.
    __device__ bool take_any_step() {
      forget(tile.thread);
      const int& window = arguments.operands.window;
      const Unused unused =
          number < 0 ? Unused::none : Stages::unused_in(shared.item(number), token - kStepTokens, window, tile.thread);
      const bool is_first = number < 0 || token >= shared.item(number).end_token();
      if (is_first && !start_item()) return false;
      const StageRun values = Stages::acquire(tile), keys = Stages::acquire(tile);
      if (unused != Unused::none) Stages::clear(values, unused, tile);
      Scores scores;
      start_turn<kStepLeaves>(values, keys, scores, [] {});
      Products::await(scores);
      Products::pin(softmax.sums());
      Stages::release(values, tile);
      Stages::release(keys, tile);

      forget(tile.thread);
      const Item& item = shared.item(number);
      const unsigned column = tile.thread / 32 * 16, lane = tile.thread % 32;
      if (is_first) {
        if (number > 0) shared.item(number - 1).store(arguments, softmax, column, 0, lane);
        if (item.band.rows == 0) return false;
        softmax = {arguments, lane};
      }
      // For the whole team, whose warps must make their products with the same instructions.
      const auto inner = item.inner(column / kTeamColumns * kTeamColumns, kTeamColumns, kStepTokens, window);
      inner_end = inner.has(token) ? inner.first + inner.count : 0;
      softmax.correct(scores, nullptr);
      if (!inner.has(token)) softmax.mask(scores, item.ahead(column, lane, token), window);
      softmax.weigh(scores, nullptr, weights);
      token += kStepTokens;
      return true;
    }

    /// All of the team's columns see all tokens of these, and of the step before each. They try to keep the peaks.
    __device__ void take_inner_steps() {
#pragma unroll 1
      for (bool has_come = false; token < inner_end; token += kStepTokens) {
        forget(tile.thread);
        StageRun values, keys;
        if (has_come) [[likely]] {
          values = tile.ring().pass(Stages::kSlabStages);
          keys = tile.ring().pass(Stages::kSlabStages);
        } else {
          values = Stages::acquire(tile);
          keys = Stages::acquire(tile);
        }
        Scores scores;
        start_turn<kEarlyLeaves>(values, keys, scores, [&] { has_come = Stages::has_turn_come(tile.ring()); });
        Products::template await<(kEarlyLeaves < kStepLeaves)>(scores);
        softmax.correct(scores, nullptr);
        float2 added{};
        softmax.template try_peaks<0, kEarlyLeaves>(scores, weights, added);
        // No weight is negative. Without the test, ptxas would wait for the values before it has worked these out.
        Stages::release({keys.first, keys.came && (kEarlyLeaves == kStepLeaves || !(added.x + added.y < 0))}, tile);
        Products::await(softmax.sums());
        Stages::release(values, tile);
        softmax.template try_peaks<kEarlyLeaves, kStepLeaves>(scores, weights, added);
        if (!softmax.accept(added)) [[unlikely]] {
          softmax.weigh(scores, nullptr, weights);
        }
      }
    }

    /// Returns false if the tile has no item at all. After its last comes one without rows.
    __device__ bool start_item() {
      if (++number % kListed == 0) list_items();
      const Item& item = shared.item(number);
      token = item.first_leaf(arguments.operands.window) * kLeafTokens;
      if (item.band.rows == 0) return number > 0;
      const StageRun slab = Stages::acquire(tile, true);
      queries.take(arguments.operands, item, tile.ring().data(slab.first), tile.thread,
                   shared.queries[tile.thread / kTeamThreads]);
      publish_to_team(tile.thread);
      Stages::release(slab, tile);
      return true;
    }

    __device__ void list_items() {
      if (tile.thread < 32) {
        __syncwarp();
        const unsigned own = number + tile.thread % kListed;
        shared.item(own) = Item::at(arguments.operands, shared.tile.index + own * shared.tile.count);
      }
      tile.sync();
    }

    /// One group of products has the first kLeaves of values and the keys, and a second any other values. Starting them
    /// takes most of their time, so what is done `meanwhile` costs none.
    template <int kLeaves, class Meanwhile>
    __device__ void start_turn(StageRun values, StageRun keys, Scores& scores, Meanwhile meanwhile) {
      using Place = typename Products::Place;
      const Place values_at(tile.ring().data(values.first)), keys_at(tile.ring().data(keys.first));
      const Place parked(&shared.queries[tile.thread / kTeamThreads]);
      uint4 held = queries.held(keys.first / kMaxStages);
      Products::pin(held);
      Products::pin(scores);
      Products::pin(softmax.sums());
#pragma unroll
      for (int leaf = 0; leaf < kStepLeaves; ++leaf) Products::pin(weights[leaf]);

      take_turn(tile.thread);
      begin_products();
      Products::template start_values<0, kLeaves>(values_at, weights, softmax.sums());
      Products::start_keys(keys_at, parked, held, scores);
      commit_products();
      meanwhile();
      if constexpr (kLeaves < kStepLeaves) {
        Products::template start_values<kLeaves, kStepLeaves>(values_at, weights, softmax.sums());
        commit_products();
      }
      give_turn(tile.thread);
    }
  };
};

}  // namespace everkernel::detail
#endif
