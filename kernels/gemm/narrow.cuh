// The GEMM for a few rows, whose time is that of reading the weights. A tile is a run of strips by up to 8 rows. A
// stage is a piece of one strip, of which each warp takes an eighth.
#pragma once

#include <kernels/gemm/narrow_input.cuh>
#include <kernels/gemm/narrow_output.cuh>

namespace everkernel::detail {

template <class Weights, class Format, class Input, bool kOneRow, int kInputs, bool kNorm>
struct NarrowGemm {
  using Arguments = NarrowArguments<Weights>;
  static constexpr bool kCompiledApart = true;
  using Slice = InputSlice<Format, Input, kOneRow, kInputs, kNorm>;
  using Output = NarrowOutput<kOneRow>;

  struct Shared {
    typename Output::Shared sums;
    RowSquares squares;
  };

  static constexpr int kUnits = ceil_div(kInputs, Format::kUnitSteps* kBlockSide);
  static constexpr int kWarpUnits = Slice::kStageSteps / Format::kUnitSteps;
  static constexpr int kStageUnits = kWarpUnits * kGemmWarps;
  static constexpr int kStageCapacity = kStageUnits * Format::kUnitBytes;
  static constexpr int kStages = Slice::kStages, kSliceStages = Slice::kSliceStages, kSlices = Slice::kSlices;

  // If registers hold only a slice of the input, a group of strips uses it before the next is fetched.
  static constexpr int kGroup = kSlices == 1 ? 1 : 4;

  static __device__ int units_in(int stage) {
    return kUnits % (kStageUnits * kSliceStages) == 0 ? kStageUnits : min(kStageUnits, kUnits - stage * kStageUnits);
  }

  struct Share {
    __device__ Share(const GemmShape& shape, Tile tile) {
      const std::uint32_t row_tiles = kOneRow ? 1 : ceil_div(shape.rows, kNarrowRows);
      if (row_tiles > 1)
        first_row = tile.index % row_tiles * kNarrowRows, tile = {tile.index / row_tiles, tile.count / row_tiles};
      // As a 32-bit number, which spares the kernel a call to the 64-bit division.
      const Range strips = tile.share(static_cast<std::uint32_t>(shape.strips));
      begin = strips.begin, end = strips.end;
    }

    int first_row = 0;
    int begin;
    int end;
  };

  static __device__ void load(const Arguments& arguments, LoadingTile& tile) {
    const Share share(arguments.shape, tile);
    if (!kOneRow && arguments.shape.rows > kNarrowRows) {
      tile.rereads = true;
      tile.bytes_in_flight *= ceil_div(arguments.shape.rows, kNarrowRows);
    }
    // The gains were last used a step ago, and `run` needs them first of all. The first tiles fetch a line to a lane.
    const std::uint32_t gain = (tile.index * 32 + tile.lane) * (kCacheLine / sizeof(float));
    if (kNorm && gain < kInputs) prefetch_to_l2(&arguments.norm[gain]);

    const char* weights = arguments.weights.template as<const char>();
#pragma unroll 1
    for (int first = share.begin; first < share.end; first += kGroup) {
#pragma unroll 1
      for (int slice = 0; slice < kSlices; ++slice) {
#pragma unroll 1
        for (int strip = first; strip < min(first + kGroup, share.end); ++strip) {
#pragma unroll 1
          for (int stage = slice * kSliceStages; stage < min((slice + 1) * kSliceStages, kStages); ++stage) {
            tile.copy(weights + (std::size_t{kUnits} * strip + stage * kStageUnits) * Format::kUnitBytes,
                      units_in(stage) * Format::kUnitBytes);
            tile.commit();
          }
        }
      }
    }
  }

  static __device__ void run(const Arguments& arguments, StreamingTile& tile, Shared& shared) {
    const Share share(arguments.shape, tile);
    const int rows = arguments.shape.live_rows(arguments.live_rows);
    Slice input(arguments, share.first_row, rows, shared.squares, tile.thread);
    Output output(share.first_row, rows, share.end, tile.thread, shared.sums);
    output.begin_batch(arguments, share.begin);
    input.prepare(tile);

#pragma unroll 1
    for (int first = share.begin; first < share.end; first += kGroup) {
      const int members = min(kGroup, share.end - first);
      float4 sums[kGroup] = {};
#pragma unroll 1
      for (int slice = 0; slice < kSlices; ++slice) {
        if constexpr (kSlices > 1) input.move_to(slice);
#pragma unroll 1
        for (int member = 0; member < kGroup; ++member) {
          if (member < members) multiply(sums[0], input, slice, tile);
          rotate(sums);
        }
      }
      if (first == share.begin) input.end_first_pass();
#pragma unroll 1
      for (int member = 0; member < members; ++member) {
        output.finish(arguments, first + member, sums[0], tile, [&](int row) { return input.late_scale(row); });
        rotate(sums);
      }
    }
  }

  /// Registers have no run-time index, so the members take turns at the front.
  static __device__ void rotate(float4 (&sums)[kGroup]) {
    const float4 front = sums[0];
#pragma unroll
    for (int i = 1; i < kGroup; ++i) sums[i - 1] = sums[i];
    sums[kGroup - 1] = front;
  }

  /// One strip by one slice.
  static __device__ void multiply(float4& sums, const Slice& input, int slice, StreamingTile& tile) {
#pragma unroll
    for (int i = 0; i < kSliceStages; ++i) {
      const int units = units_in(slice * kSliceStages + i);
      if (units <= 0) break;

      const Stage stage = tile.acquire();
      typename Format::template Codes<Format::kUnitSteps> codes[kWarpUnits];
#pragma unroll
      for (int j = 0; j < kWarpUnits; ++j) {
        // Beyond the strip's end the input is zero, so any unit will do.
        const int unit = min(static_cast<int>(tile.thread / 32 * kWarpUnits + j), units - 1);
        codes[j] = {static_cast<const char*>(stage.data) + unit * Format::kUnitBytes, 0, tile.thread % 32};
      }
#pragma unroll
      for (int j = 0; j < kWarpUnits; ++j) input.accumulate(sums, codes[j], (i * kWarpUnits + j) * Format::kUnitSteps);
      // Any sooner, its fence would keep the first product waiting for the last of the codes.
      tile.release(stage);
    }
  }
};

}  // namespace everkernel::detail
