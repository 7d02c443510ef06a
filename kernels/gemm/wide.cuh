// The GEMM for many rows, whose time is that of the tensor cores. Each warp has one strip of an item and all its rows.
// Stages come as a unit of all 8 strips, then the tiled input for that unit.
#pragma once

#include <kernels/common/wgmma.cuh>
#include <kernels/gemm/compressed.cuh>
#include <kernels/gemm/wide_output.cuh>

namespace everkernel::detail {

template <class Weights, class Format, bool kOnlyLogits = false>
struct WideGemm {
  using Arguments = WideArguments<Weights, kOnlyLogits>;
  using Weight = typename Format::Number;
  using Shared = WideShared;

  static constexpr int kStageCapacity = kWideStrips * Format::kMostUnitBytes;
  static constexpr bool kMoreRegisters = true;
  static constexpr int kUnitColumns = Format::kUnitSteps * kBlockSide;

  // A piece is the item's rows over kTiledColumns.
  static constexpr int kUnitPieces = kUnitColumns / kTiledColumns;
  static constexpr int kRowBytes = 2 * kTiledColumns;

  /// Whether each piece needs a stage of its own. Otherwise two share one.
  static __device__ constexpr bool is_tall(int height) { return kMostHeight > 128 && height > 128; }

  static __device__ WidePlan plan_for(const Arguments& arguments, Tile tile, std::uint32_t lane) {
    return {arguments.shape, arguments.shape.live_rows(arguments.live_rows), kUnitColumns, tile.count, lane};
  }

  static __device__ void load(const Arguments& arguments, LoadingTile& tile) {
    const WidePlan plan = plan_for(arguments, tile, tile.lane);
#pragma unroll 1
    for (std::uint32_t index = plan.first_of(tile); index < plan.items; index += plan.stride) {
      const WideItem item(plan, arguments.shape, index);
      is_tall(plan.height) ? load_item<true>(arguments, plan, item, tile)
                           : load_item<false>(arguments, plan, item, tile);
    }
  }

  template <bool kTall>
  static __device__ void load_item(const Arguments& arguments, const WidePlan& plan, const WideItem& item,
                                   LoadingTile& tile) {
    const GemmShape& shape = arguments.shape;
    const std::uint32_t piece_stride = uniform(kRowBytes * tiled_rows(shape.rows));
    const auto matrix = Format::matrix_of(arguments);
    const std::uint32_t unit_bytes = Format::kVaries ? uniform(matrix.unit_bytes) : matrix.unit_bytes;
    const std::uint32_t strip_bytes = uniform(unit_bytes * shape.units);
    const char* weights = uniform(matrix.unit(std::size_t{1} * item.first_strip * shape.units + item.first_unit));
    const char* input = uniform(arguments.input.template as<const char>() + std::size_t{kRowBytes} * item.first_row +
                                std::size_t{piece_stride} * item.first_unit * kUnitPieces);
    const int last_strip = uniform(shape.strips - 1 - item.first_strip);
    const std::uint32_t piece_bytes = uniform(tiled_rows(item.rows) * kRowBytes);
    const bool rereads = uniform(plan.row_tiles) > 1;
    // Missing strips repeat the last, since a branch between two copies costs more than a copy.
    const auto strip_at = [&](int strip) {
      return weights + std::size_t{strip_bytes} * static_cast<std::uint32_t>(min(strip, last_strip));
    };
    const auto input_from = [&](int first) {
      const auto piece_at = [=](int piece) { return input + std::size_t{piece_stride} * (first + piece); };
      constexpr int kCount = kTall ? 1 : 2;
      return pieces<kCount>(piece_at, kCount, piece_bytes, true);
    };
    const auto fill = [&](const auto&... stages) {
      tile.ring().reserve(sizeof...(stages));
      tile.ring().fill(stages...);
    };
#pragma unroll 1
    for (int left = uniform(item.units); left > 0;
         --left, weights += unit_bytes, input += std::size_t{piece_stride} * kUnitPieces) {
      const auto unit = pieces<kWideStrips>(strip_at, kWideStrips, unit_bytes, rereads);
      kTall ? fill(unit, input_from(0), input_from(1)) : fill(unit, input_from(0));
      if (kUnitPieces > 2) kTall ? fill(input_from(2), input_from(3)) : fill(input_from(2));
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
        multiply<64>(sums, arguments, item, tile);
      } else if (kMostHeight == 128 || height == 128) {
        multiply<128>(sums, arguments, item, tile);
      } else if constexpr (kMostHeight == 256) {
        height == 192 ? multiply<192>(sums, arguments, item, tile) : multiply<256>(sums, arguments, item, tile);
      }
      forget(tile.thread);
      WideOutput<Weight, Arguments>(arguments, shared, tile.thread).finish(sums);
      __syncwarp();
      if (tile.thread % 32 == 0) progress.index += progress.plan.stride;
    }
  }

  /// A round is four steps.
  template <int kHeight>
  static __device__ void multiply(float (&sums)[kMostSums], const Arguments& arguments, const WideItem& item,
                                  StreamingTile& tile) {
#if EVERKERNEL_SM90A
    if (Format::kPlain && tile.stages() >= 6) return multiply_in_place<kHeight>(sums, item, tile);
#endif
    multiply_unpacked<kHeight>(sums, arguments, item, tile);
  }

#if EVERKERNEL_SM90A
  /// The tensor cores read the weights from the ring, and always have the next round waiting.
  template <int kHeight>
  static __device__ void multiply_in_place(float (&sums)[kMostSums], const WideItem& item, StreamingTile& tile) {
    constexpr int kHeld = is_tall(kHeight) ? 3 : 2;
    const int piece_bytes = tiled_rows(item.rows) * kRowBytes;
    Stage before[kHeld] = {};
    int units = item.units;
#pragma unroll 1
    do {
      Stage stages[kHeld];
#pragma unroll
      for (Stage& stage : stages) stage = tile.acquire();
      const char* unit = static_cast<const char*>(stages[0].data) + tile.thread / 128 * 4 * Format::kMostUnitBytes;
      const auto at = [&](int step) { return squares_at(unit, step, Format::kMostUnitBytes / 2); };
      const std::uint64_t weights[4] = {at(0), at(1), at(2), at(3)};
      const void* const pieces[2] = {
          stages[1].data, static_cast<const char*>(stages[kHeld - 1].data) + (is_tall(kHeight) ? 0 : piece_bytes)};
      start_product<Weight, kHeight>(sums, weights, pieces, 0);
      await_products<kHeight, 1>(sums);
#pragma unroll
      for (int i = 0; i < kHeld; ++i) tile.release<false>(before[i]), before[i] = stages[i];
    } while (--units > 0);
    await_products<kHeight>(sums);
#pragma unroll
    for (const Stage& stage : before) tile.release<false>(stage);
  }
#endif

  /// While one warpgroup fetches and unpacks, the tensor cores work for the other.
  ///
  /// No branch may come between a product's start and its end: ptxas then reuses the weights' registers too early. And
  /// if a product is left unfinished across rounds, it keeps them for the kernel's whole life.
  template <int kHeight>
  static __device__ void multiply_unpacked(float (&sums)[kMostSums], const Arguments& arguments, const WideItem& item,
                                           StreamingTile& tile) {
    constexpr bool kTall = is_tall(kHeight);
    const int piece_bytes = tiled_rows(item.rows) * kRowBytes;
    const auto matrix = Format::matrix_of(arguments);
    int units = item.units;
#pragma unroll 1
    do {
      const Stage weights = tile.acquire();
      const char* unit = static_cast<const char*>(weights.data) + tile.thread / 32 * matrix.unit_bytes;
#pragma unroll
      for (int step = 0; step < Format::kUnitSteps; step += 4) {
        const bool last = step + 4 == Format::kUnitSteps;
        const typename Format::template Codes<4> codes(matrix, unit, step, tile.thread % 32);
        if (last && kTall) tile.release(weights);
        const Stage first = tile.acquire(), second = kTall ? tile.acquire() : first;

        const uint4 fragments[4] = {codes.scaled(0), codes.scaled(1), codes.scaled(2), codes.scaled(3)};
        const void* const pieces[2] = {first.data, static_cast<const char*>(second.data) + (kTall ? 0 : piece_bytes)};
        start_product<Weight, kHeight>(sums, fragments, pieces, tile.thread % 32);
        if (last && !kTall) tile.release(weights);
        await_products<kHeight>(sums);
        tile.release<kThreadsReadInput>(first);
        if (kTall) tile.release<kThreadsReadInput>(second);
      }
    } while (--units > 0);
  }
};

}  // namespace everkernel::detail
