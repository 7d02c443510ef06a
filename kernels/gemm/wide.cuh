// The GEMM for many rows. Each tile goes through the items that the plan gives it.
#pragma once

#include <kernels/gemm/wide_output.cuh>
#include <kernels/gemm/wide_product.cuh>

namespace everkernel::detail {

template <class Weights, class Format, bool kOnlyLogits = false>
struct WideGemm {
  using Arguments = WideArguments<Weights, kOnlyLogits>;
  using Weight = typename Format::Number;
  using Product = WideProduct<Format>;
  using Shared = WideShared;

  static constexpr int kStageCapacity = Product::kStageCapacity;
  static constexpr bool kMoreRegisters = true;

  static __device__ WidePlan plan_for(const Arguments& arguments, Tile tile, std::uint32_t lane) {
    return {arguments.shape, arguments.shape.live_rows(arguments.live_rows), Product::kUnitColumns, tile.count, lane};
  }

  static __device__ void load(const Arguments& arguments, LoadingTile& tile) {
    const WidePlan plan = plan_for(arguments, tile, tile.lane);
#pragma unroll 1
    for (std::uint32_t index = plan.first_of(tile); index < plan.items; index += plan.stride) {
      const WideItem item(plan, arguments.shape, index);
      Product::is_tall(plan.height) ? Product::template load<true>(arguments, plan.row_tiles, item, tile)
                                    : Product::template load<false>(arguments, plan.row_tiles, item, tile);
    }
  }

  static __device__ void run(const Arguments& arguments, StreamingTile& tile, Shared& shared) {
    // The sums leave no registers to spare, so the plan and the item stay in shared memory.
    WideProgress& progress = shared.of[tile.thread / 32];
    const WidePlan plan = plan_for(arguments, tile, tile.thread % 32);
    progress.plan = plan, progress.index = plan.first_of(tile);
    for (__syncwarp(); progress.index < progress.plan.items; __syncwarp()) {
      progress.item = {progress.plan, arguments.shape, progress.index};
      __syncwarp();
      const WideItem& item = progress.item;
      if (arguments.shape.square_parts > 0 && (!progress.plan.keeps_rows || progress.index < progress.plan.stride)) {
        forget(tile.thread);
        WideOutput<Weight, Arguments>(arguments, shared, tile.thread).find_scales(tile);
      }
      float sums[kMostSums] = {};
      const int height = progress.plan.height;
      if (height == 64) {
        Product::template multiply<64>(sums, arguments, item, tile);
      } else if (kMostHeight == 128 || height == 128) {
        Product::template multiply<128>(sums, arguments, item, tile);
      } else if constexpr (kMostHeight == 256) {
        height == 192 ? Product::template multiply<192>(sums, arguments, item, tile)
                      : Product::template multiply<256>(sums, arguments, item, tile);
      }
      forget(tile.thread);
      WideOutput<Weight, Arguments>(arguments, shared, tile.thread).finish(sums);
      __syncwarp();
      if (tile.thread % 32 == 0) progress.index += progress.plan.stride;
    }
  }
};

}  // namespace everkernel::detail
