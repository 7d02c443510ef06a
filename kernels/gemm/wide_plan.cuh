// How the wide GEMM's work is cut up. An item is 8 strips by 64 to 256 rows, over all units or one split of them.
#pragma once

#include <everkernel/streaming.cuh>

#include <kernels/gemm/arguments.hpp>

namespace everkernel::detail {

inline constexpr int kWideStrips = kStreamingThreads / 32;

/// The sums of taller items need the registers that only sm_90a lends.
inline constexpr int kMostHeight = EVERKERNEL_SM90A ? 256 : 128;

/// Exact below 2^21, in a fifth of the instructions. A task's first load waits for a dozen of them.
__device__ __forceinline__ std::uint32_t quotient(std::uint32_t dividend, std::uint32_t divisor) {
  return static_cast<std::uint32_t>(__fdividef(dividend + 0.5F, divisor));
}

/// A whole warp makes it, and every warp of every SM comes to the same.
struct WidePlan {
  /// Each lane estimates the cycles for one choice of height and splits, and the cheapest wins.
  __device__ WidePlan(const GemmShape& shape, int live_rows, int unit_columns, std::uint32_t sms, std::uint32_t lane)
      : rows(live_rows) {
    choose(shape, lane);
    const float rounds = quotient(shape.units + splits - 1, splits) * (unit_columns / 64);
    const float round = fmaxf(600, 150 + 3.75F * height);
    const float ending = splits == 1 ? 1500 + 16.0F * height : 6000 + 20.0F * height;
    // Splits wait for each other, so each needs an SM of its own.
    const bool possible =
        splits == 1 || (items <= min(sms, kMaxSplitTiles) && height <= kMaxSplitRows && splits <= shape.units);
    const std::uint32_t cost =
        possible ? __float_as_uint(quotient(items + sms - 1, sms) * (rounds * round + ending)) : ~0U;
    choose(shape, __reduce_min_sync(0xFFFFFFFF, cost / 32 * 32 + lane) % 32);
  }

  int rows;
  int height;
  std::uint32_t splits;
  std::uint32_t row_tiles;
  std::uint32_t items;

 private:
  __device__ void choose(const GemmShape& shape, std::uint32_t choice) {
    const std::uint32_t sixty_fours = choice % (kMostHeight / 64) + 1;
    height = 64 * sixty_fours, splits = choice / 4 + 1;
    row_tiles = quotient((rows + height - 1U) / 64, sixty_fours);
    items = row_tiles * ceil_div(shape.strips, kWideStrips) * splits;
  }
};

/// Items that run at the same time share their weights.
struct WideItem {
  __device__ WideItem(const WidePlan& plan, const GemmShape& shape, std::uint32_t index) {
    const std::uint32_t whole = quotient(index, plan.splits), column = quotient(whole, plan.row_tiles);
    split = index - whole * plan.splits;
    first_row = (whole - column * plan.row_tiles) * plan.height;
    rows = min(plan.height, plan.rows - first_row);
    first_strip = column * kWideStrips;
    const std::uint32_t each = quotient(shape.units, plan.splits), longer = shape.units - each * plan.splits;
    first_unit = split * each + min(split, longer);
    units = each + (split < longer ? 1 : 0);
  }

  std::uint32_t split;
  int first_row;
  int rows;
  int first_strip;
  int first_unit;
  int units;
};

}  // namespace everkernel::detail
