// The streaming GEMM. A tile is a run of strips, and a stage is up to 32 blocks of one strip, four for each warp.
#pragma once

#include <kernels/gemm/gemm_output.cuh>

namespace everkernel::detail {

template <class Weights, class Weight, class Input, class Output, int kMaxRows, int kInputs, bool kNorm, bool kBias,
          bool kGated, bool kResidual, int kQuantization, int kScaleGroup>
struct StreamingGemm {
  using Arguments = GemmArguments<Weights>;

  struct Shared {
    WarpSums sums;
    float squares[32];
  };

  static constexpr int kBlocks = PackedLayout{1, kInputs, false}.padded_columns() / kBlockSide;

  static constexpr int kStages = ceil_div(kBlocks, kStageBlocks);

  // Registers hold a slice of the input and the sums of a group of strips. More rows mean a shorter slice, and then a
  // larger group, so that the input is read again less often.
  static constexpr int kSliceStages = smaller(kStages, kMaxRows == 1 ? 8 : kMaxRows == 8 ? 2 : 1);
  static constexpr int kSlices = ceil_div(kStages, kSliceStages);
  static constexpr int kGroup = kSlices == 1 || kMaxRows == 1 ? 1 : kMaxRows <= 16 ? 4 : 2;

  using Slice = InputSlice<Weight, Input, kMaxRows, kInputs, kSliceStages * kStageSteps, kNorm>;
  static constexpr int kRowTiles = Slice::kRowTiles;

  static __device__ int blocks_in(int stage) {
    return kBlocks % kStageBlocks == 0 && kStages % kSliceStages == 0
               ? kStageBlocks
               : min(kStageBlocks, kBlocks - stage * kStageBlocks);
  }

  /// As a 32-bit number, which spares the kernel a call to the 64-bit division.
  static __device__ Range strips_of(const Arguments& arguments, Tile tile) {
    return tile.share(static_cast<std::uint32_t>(arguments.strips));
  }

  static __device__ void load(const Arguments& arguments, LoadingTile& tile) {
    const Range share = strips_of(arguments, tile);
    const int end = share.end;
    const char* weights = arguments.weights.template as<const char>();
    // The gains were last used a step ago, and `run` needs them first of all. The first tiles fetch a line to a lane.
    const std::uint32_t gain = (tile.index * 32 + lane()) * (kCacheLine / sizeof(float));
    if (kNorm && gain < kInputs) prefetch_to_l2(&arguments.norm[gain]);
#pragma unroll 1
    for (int first = share.begin; first < end; first += kGroup) {
#pragma unroll 1
      for (int slice = 0; slice < kSlices; ++slice) {
#pragma unroll 1
        for (int strip = first; strip < min(first + kGroup, end); ++strip) {
#pragma unroll 1
          for (int stage = slice * kSliceStages; stage < min((slice + 1) * kSliceStages, kStages); ++stage) {
            tile.copy(weights + (std::size_t{kBlocks} * strip + stage * kStageBlocks) * kBlockBytes,
                      blocks_in(stage) * kBlockBytes);
            tile.commit();
          }
        }
      }
    }
  }

  static __device__ void run(const Arguments& arguments, StreamingTile& tile, Shared& shared) {
    const int rows = arguments.live_rows.empty() ? arguments.rows : min(arguments.live_rows[0], arguments.rows);
    const Range share = strips_of(arguments, tile);
    const int end = share.end;
    OutputStage<Output, Slice::kFolded, kGroup, kRowTiles, kBias, kGated, kResidual> output(
        arguments, rows, share.begin, end, tile.thread, shared.sums);
    Slice input(arguments, rows, shared.squares, tile);

#pragma unroll 1
    for (int first = share.begin; first < end; first += kGroup) {
      float sums[kGroup][kRowTiles][4] = {};
#pragma unroll 1
      for (int slice = 0; slice < kSlices; ++slice) {
        input.move_to(slice);
#pragma unroll
        for (int member = 0; member < kGroup; ++member) {
          if (first + member < end) multiply(sums[member], input, slice, tile);
        }
      }

#pragma unroll
      for (int i = 0; i < kGroup * kRowTiles; ++i) {
        const int member = i / kRowTiles, row_tile = i % kRowTiles;
        if (first + member >= end || 8 * row_tile >= rows) continue;
        output.finish(first + member, member, row_tile, sums[member][row_tile], tile);
      }
      output.advance_to(first + kGroup);
    }
  }

  /// One strip by one slice.
  static __device__ void multiply(float (&sums)[kRowTiles][4], const Slice& input, int slice, StreamingTile& tile) {
    const int warp = tile.thread / 32;
#pragma unroll
    for (int i = 0; i < kSliceStages; ++i) {
      const int blocks = blocks_in(slice * kSliceStages + i);
      if (blocks <= 0) break;

      const Stage stage = tile.acquire();
      uint4 weights[kStageSteps];
#pragma unroll
      for (int step = 0; step < kStageSteps; ++step) {
        const bool loaded = blocks == kStageBlocks || warp * kStageSteps + step < blocks;
        weights[step] = loaded
                            ? static_cast<const uint4*>(stage.data)[(warp * kStageSteps + step) * 32 + tile.thread % 32]
                            : uint4{};
      }
      tile.release(stage);
#pragma unroll
      for (int step = 0; step < kStageSteps; ++step) input.accumulate(sums, weights[step], i * kStageSteps + step);
    }
  }
};

}  // namespace everkernel::detail
