// How the wide GEMM's work is cut up. An item is 8 strips by 64 to 256 rows, over all units or one split of them.
#pragma once

#include <everkernel/streaming.cuh>

#include <kernels/gemm/arguments.hpp>

namespace everkernel::detail {

inline constexpr int kWideStrips = kStreamingThreads / 32;

/// The sums of taller items need the registers that only sm_90a lends.
inline constexpr int kMostHeight = EVERKERNEL_SM90A ? 256 : 128;

/// A whole warp makes it, and every warp of every SM comes to the same.
struct WidePlan {
  /// Each lane estimates the cycles for one choice of height and splits, and the cheapest wins.
  __device__ WidePlan(const GemmShape& shape, int live_rows, int unit_columns, std::uint32_t sms, std::uint32_t lane)
      : rows(live_rows) {
    choose(shape, lane);
    const float waves = (items + sms - 1) / sms;
    const float main_loop = ceil_div(shape.units, splits) * (unit_columns / 64) * (100.0F + 3.75F * height);
    const float ending = splits == 1 ? 1000 + 12.0F * height : 5500 + 20.0F * height;
    // Splits wait for each other, so each needs an SM of its own.
    const bool possible =
        splits == 1 || (items <= min(sms, kMaxSplitTiles) && height <= kMaxSplitRows && splits <= shape.units);
    const std::uint32_t cost = possible ? __float_as_uint(waves * (main_loop + ending)) : ~0U;
    choose(shape, __reduce_min_sync(0xFFFFFFFF, cost / 32 * 32 + lane) % 32);
  }

  int rows;
  int height;
  std::uint32_t splits;
  std::uint32_t row_tiles;
  std::uint32_t items;

 private:
  __device__ void choose(const GemmShape& shape, std::uint32_t choice) {
    height = 64 * (choice % (kMostHeight / 64) + 1), splits = choice / 4 + 1;
    row_tiles = (static_cast<std::uint32_t>(rows) + height - 1) / height;
    items = row_tiles * ceil_div(shape.strips, kWideStrips) * splits;
  }
};

/// Items that run at the same time share their weights.
struct WideItem {
  __device__ WideItem(const WidePlan& plan, const GemmShape& shape, std::uint32_t index)
      : split(index % plan.splits),
        first_row(index / plan.splits % plan.row_tiles * plan.height),
        rows(min(plan.height, plan.rows - first_row)),
        first_strip(index / plan.splits / plan.row_tiles * kWideStrips),
        first_unit(shape.units * split / plan.splits),
        units(shape.units * (split + 1) / plan.splits - first_unit) {}

  std::uint32_t split;
  int first_row;
  int rows;
  int first_strip;
  int first_unit;
  int units;
};

}  // namespace everkernel::detail
