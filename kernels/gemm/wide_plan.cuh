// How the wide GEMM's work is cut up. An item is 8 strips by 64 to 256 rows. Items go round the SMs in waves, and those
// of a last wave that would leave SMs idle are each split into runs of units.
#pragma once

#include <everkernel/streaming.cuh>
#include <kernels/common/quotient.cuh>

#include <kernels/gemm/arguments.hpp>

namespace everkernel::detail {

static_assert(kWideStrips == kComputeWarps);

/// The sums of taller items need the registers that only sm_90a lends.
inline constexpr int kMostHeight = EVERKERNEL_SM90A ? kMostWideRows : 128;

/// A whole warp makes it, and every warp of every SM comes to the same.
struct WidePlan {
  /// Each lane estimates the cycles for one choice of height and splits, and the cheapest wins.
  __device__ WidePlan(const GemmShape& shape, int live_rows, int unit_columns, std::uint32_t sms, std::uint32_t lane)
      : rows(live_rows) {
    choose(shape, sms, lane);
    const float unit = unit_columns / 64 * (512 + 4.0F * height), ending = 1000 + 16.0F * height;
    const float last =
        quotient(shape.units + splits - 1, splits) * unit + (splits == 1 ? ending : 6000 + 40.0F * height);
    const float cycles = quotient(wholes, sms) * (shape.units * unit + ending) + (items > wholes ? last : 0);
    // Splits wait for each other, so each needs an SM of its own.
    const bool possible = splits == 1 || (items - wholes <= min(sms, kMaxSplitTiles) && splits <= shape.units &&
                                          height <= most_split_rows(shape.rows));
    const std::uint32_t cost = possible ? __float_as_uint(cycles) : ~0U;
    choose(shape, sms, __reduce_min_sync(0xFFFFFFFF, cost / 32 * 32 + lane) % 32);

    // A tile that keeps its rows needs their scales only once, which is worth leaving SMs idle if it takes no longer.
    const std::uint32_t even = max(quotient(sms, max(row_tiles, 1U)) * row_tiles, 1U);
    keeps_rows = row_tiles == 1 || (splits == 1 && row_tiles <= sms &&
                                    quotient(items + even - 1, even) == quotient(items + sms - 1, sms));
    stride = keeps_rows ? even : sms;
  }

  /// Of the items, or none.
  __device__ std::uint32_t first_of(Tile tile) const { return tile.index < stride ? tile.index : items; }

  int rows;
  int height;
  std::uint32_t row_tiles;
  std::uint32_t wholes;  // The items of the full waves.
  std::uint32_t splits;  // Of each of the others.
  std::uint32_t items;   // With each split as one.
  std::uint32_t stride;  // From one of a tile's items to the next.
  bool keeps_rows;

 private:
  __device__ void choose(const GemmShape& shape, std::uint32_t sms, std::uint32_t choice) {
    const std::uint32_t sixty_fours = choice % (kMostHeight / 64) + 1;
    height = 64 * sixty_fours, splits = choice / 4 + 1;
    row_tiles = quotient((rows + height - 1U) / 64, sixty_fours);
    const std::uint32_t all = row_tiles * ceil_div(shape.strips, kWideStrips);
    wholes = quotient(all, sms) * sms;
    items = wholes + (all - wholes) * splits;
  }
};

/// Items that run at the same time share their weights.
struct WideItem {
  __device__ WideItem(const WidePlan& plan, const GemmShape& shape, std::uint32_t index)
      : splits(index < plan.wholes ? 1 : plan.splits) {
    const std::uint32_t before = min(index, plan.wholes), further = quotient(index - before, splits);
    const std::uint32_t column = quotient(before + further, plan.row_tiles);
    split = index - before - further * splits;
    first_row = (before + further - column * plan.row_tiles) * plan.height;
    rows = min(plan.height, plan.rows - first_row);
    first_strip = column * kWideStrips;
    const std::uint32_t each = quotient(shape.units, splits), longer = shape.units - each * splits;
    first_unit = split * each + min(split, longer);
    units = each + (split < longer ? 1 : 0);
  }

  std::uint32_t splits;
  std::uint32_t split;
  int first_row;
  int rows;
  int first_strip;
  int first_unit;
  int units;
};

}  // namespace everkernel::detail
