// The grouped product for more than 8 rows. An item is eight strips of one group, multiplied as in the wide GEMM.
#pragma once

#include <kernels/experts/expert_matrix.cuh>
#include <kernels/experts/job_output.cuh>
#include <kernels/gemm/wide_product.cuh>

namespace everkernel::detail {

template <class Format>
struct WideGroupedGemm {
  using Arguments = WideGroupedArguments;
  using Product = WideProduct<Format>;

  static constexpr int kStageCapacity = Product::kStageCapacity;
  static constexpr bool kMoreRegisters = true;
  static constexpr int kHeight = smaller(kMostHeight, 192);
  /// The epilogue takes so many pairs at a time, and each lane knows one of them.
  static constexpr int kBatch = 32;

  /// Its rows are sorted pairs, and begin with a whole block of 8. Those before `first_pair` are another group's.
  struct Item {
    static constexpr int first_unit = 0;
    int units;
    int first_strip;
    int first_row;
    int rows;
    int first_pair;
    int expert;
  };

  struct Operands : ExpertMatrix {
    __device__ Operands(const Arguments& arguments, int expert)
        : ExpertMatrix(arguments, expert),
          input(arguments.input),
          shape{.rows = arguments.grouped().pairs, .strips = arguments.shape.strips, .units = arguments.shape.units} {}

    const Streamed<void>& input;
    GemmShape shape;
  };

  /// SMs that run at the same time take the strips of the same few groups, so they share the input through L2.
  template <class Visit>
  static __device__ void for_each_item(const Arguments& arguments, Tile tile, Visit visit) {
    const unsigned each = ceil_div(arguments.shape.strips, kWideStrips);
    const unsigned items = arguments.grouped().count() * each;
#pragma unroll 1
    for (unsigned index = tile.index; index < items; index += tile.count) {
      const PairGroup group = arguments.grouped().group(index / each);
      const int first_strip = index % each * kWideStrips, end = group.first + group.count;
      int row = group.first / 8 * 8;
#pragma unroll 1
      do {
        visit(Item{arguments.shape.units, first_strip, row, min(kHeight, end - row), group.first, group.expert});
        row += kHeight;
      } while (kHeight < kWideGroupPairs && row < end);
    }
  }

  static __device__ void load(const Arguments& arguments, LoadingTile& tile) {
    for_each_item(arguments, tile, [&](const Item& item) {
      const Operands operands(arguments, item.expert);
      // A full group is likely to be followed by another of its expert.
      const std::uint32_t row_tiles = item.rows >= smaller(kHeight, kWideGroupPairs) ? 2 : 1;
      Product::is_tall(item.rows) ? Product::template load<true>(operands, row_tiles, item, tile)
                                  : Product::template load<false>(operands, row_tiles, item, tile);
    });
  }

  static __device__ void run(const Arguments& arguments, StreamingTile& tile) {
    for_each_item(arguments, tile, [&](const Item& item) {
      forget(tile.thread);
      const Operands operands(arguments, item.expert);
      int pairs[kHeight / kBatch];
#pragma unroll
      for (int i = 0; i < kHeight / kBatch; ++i) {
        const int row = i * kBatch + tile.thread % 32, place = item.first_row + row;
        pairs[i] = row < item.rows && place >= item.first_pair ? arguments.grouped().sorted_pairs()[place] : -1;
      }
      float sums[kHeight / 2] = {};
      if (item.rows <= 64) {
        Product::template multiply<64>(sums, operands, item, tile);
      } else if (kHeight == 128 || item.rows <= 128) {
        Product::template multiply<128>(sums, operands, item, tile);
      } else if constexpr (kHeight == 192) {
        Product::template multiply<192>(sums, operands, item, tile);
      }
      forget(tile.thread);
      const int strip = item.first_strip + tile.thread / 32;
      if (strip < arguments.shape.strips) store(sums, pairs, arguments, item, strip, tile.thread % 32);
    });
  }

  static __device__ void store(float (&sums)[kHeight / 2], int (&pairs)[kHeight / kBatch], const Arguments& arguments,
                               const Item& item, int strip, unsigned lane) {
    const JobOutput<typename Format::Number> output(arguments, item.expert, strip, lane);
    const GroupedShape shape = arguments.shape;
    void* to = arguments.output.data();
    // Registers have no run-time index, so the batches take turns at the front.
#pragma unroll 1
    for (int left = item.rows; left > 0; left -= kBatch) {
#pragma unroll
      for (int i = 0; i < kBatch / 4; ++i) {
        const int pair = __shfl_sync(0xFFFFFFFF, pairs[0], i / 2 * 8 + lane % 4 * 2 + i % 2);
        output.store(shape, to, pair, sums[i / 2 * 4 + i % 2], sums[i / 2 * 4 + i % 2 + 2]);
      }
#pragma unroll
      for (int i = kBatch / 2; i < kHeight / 2; ++i) sums[i - kBatch / 2] = sums[i];
#pragma unroll
      for (int i = 1; i < kHeight / kBatch; ++i) pairs[i - 1] = pairs[i];
    }
  }
};

}  // namespace everkernel::detail
