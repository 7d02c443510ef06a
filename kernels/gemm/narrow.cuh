// The GEMM for a few rows, whose time is that of reading the weights. A tile is a run of strips by up to 8 rows. A
// stage is a piece of one strip, of which each warp takes an eighth.
#pragma once

#include <kernels/gemm/compressed.cuh>
#include <kernels/gemm/narrow_output.cuh>
#include <kernels/gemm/narrow_stages.cuh>
#include <kernels/gemm/stage_loader.cuh>

namespace everkernel::detail {

/// A warp takes several stages into its registers and then multiplies them side by side. It unpacks the first of them
/// while the input is still awaited, which leaves a small matrix little to do once that has come.
template <class Weights, class Format, class Input, bool kOneRow, int kInputs, bool kNorm>
struct NarrowGemm {
  using Arguments = NarrowArguments<Weights>;
  static constexpr bool kCompiledApart = true;
  static constexpr int kUnits = ceil_div(kInputs, Format::kUnitSteps* kBlockSide);
  using Slice = InputSlice<Format, Input, kOneRow, kInputs, kNorm>;
  using Stages = NarrowStages<Format, Slice, kUnits>;
  using Codes = typename Format::template Codes<Format::kUnitSteps>;
  using Matrix = StoredMatrix<Weights>;

  static constexpr int kStageCapacity = Stages::kCapacity;
  static constexpr int kSliceStages = Slice::kSliceStages, kSlices = Slice::kSlices;

  /// For the input and the held stages together.
  static constexpr int kRegisters = EVERKERNEL_SM90A ? 116 : 72;
  static constexpr int kStageRegisters = Format::kScaled ? 24 : 16;
  static constexpr bool kReadsEarly = kOneRow && kSlices == 1 && Slice::kRegisters + kStageRegisters <= kRegisters;
  static constexpr int kMostHeld =
      kReadsEarly ? smaller(Format::kScaled ? 2 : 6, (kRegisters - Slice::kRegisters) / kStageRegisters)
      : Format::kScaled || !EVERKERNEL_SM90A ? 1
                                             : 2;
  static constexpr bool kMoreRegisters = kMostHeld > 1;
  /// What is held is a part of one strip's slice, or some whole strips.
  static constexpr int kParts = ceil_div(kSliceStages, kMostHeld);
  static constexpr int kPartStages = ceil_div(kSliceStages, kParts);
  static constexpr int kHeldStrips = kReadsEarly ? smaller(4, larger(1, kMostHeld / kSliceStages)) : 1;
  static constexpr int kHeldStages = kHeldStrips * kPartStages;
  using Held = Codes[kHeldStages][Stages::kWarpUnits];
  using Sums = float4[kHeldStrips];
  using Output = NarrowOutput<kOneRow, kHeldStrips>;

  struct Shared {
    typename Output::Shared sums;
    RowSquares squares;
  };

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

    load_stages<false>(Stages(Format::matrix_of(arguments), share.begin, share.end), kStageCapacity, tile);
  }

  static __device__ void run(const Arguments& arguments, StreamingTile& tile, Shared& shared) {
    constexpr int kGroup = Stages::kGroupStrips;
    Share share(arguments.shape, tile);
    Matrix matrix = Format::matrix_of(arguments);
    const int rows = arguments.shape.live_rows(arguments.live_rows);
    Slice input(arguments, share.first_row, rows, shared.squares, tile.thread);
    Output output(share.first_row, rows, share.end, tile.thread, shared.sums);
    output.begin_batch(arguments, share.begin);
    if constexpr (!kReadsEarly) input.prepare(tile);

#pragma unroll 1
    for (int first = share.begin; first < share.end; first += kGroup * kHeldStrips) {
      const int members = min(kGroup, share.end - first);
      Sums sums[kGroup] = {};
#pragma unroll 1
      for (int slice = 0; slice < kSlices; ++slice) {
        if constexpr (kSlices > 1) input.move_to(slice);
#pragma unroll 1
        for (int member = 0; member < kGroup; ++member) {
#pragma unroll 1
          for (int part = 0; part < kParts && (kGroup == 1 || member < members); ++part) {
            // Or the loops would keep more conditions than there are registers for them.
            forget(tile.thread);
            if constexpr (Format::kVaries) make_opaque(matrix.unit_bytes);
            Held held{};
            const int strips = kHeldStrips == 1 ? 1 : min(kHeldStrips, share.end - first);
            __builtin_assume(strips > 0);
            take(held, matrix, slice * kSliceStages + part * kPartStages, strips * stages_in(slice, part), tile);
            if (kReadsEarly && first == share.begin && part == 0) input.prepare(tile);
            multiply<0, kParts>(sums[0], held, input, slice, part);
          }
          rotate(sums);
        }
      }
      forget(tile.thread), make_opaque(share.begin);
      if (first == share.begin) input.end_first_pass();
#pragma unroll 1
      for (int member = 0; member < members; ++member) {
        output.finish(arguments, first + member, sums[0], tile, [&](int row) { return input.late_scale(row); });
        rotate(sums);
      }
    }
  }

  /// Registers have no run-time index, so the members take turns at the front.
  template <int kGroup>
  static __device__ void rotate(Sums (&sums)[kGroup]) {
    const float4 front = sums[0][0];
#pragma unroll
    for (int i = 1; i < kGroup; ++i) sums[i - 1][0] = sums[i][0];
    sums[kGroup - 1][0] = front;
  }

  static __device__ int stages_in(int slice, int part) {
    const int of_slice =
        Slice::kStages % kSliceStages == 0 ? kSliceStages : min(kSliceStages, Slice::kStages - slice * kSliceStages);
    return Slice::kStages % kSliceStages == 0 && kSliceStages % kPartStages == 0
               ? kPartStages
               : min(kPartStages, of_slice - part * kPartStages);
  }

  /// The next `count` stages, of which the first is stage `first` of its strip.
  static __device__ void take(Held& held, const Matrix& matrix, int first, int count, StreamingTile& tile) {
    constexpr int kRun = kHeldStages <= 4 ? kHeldStages : 3;
    const unsigned lane = tile.thread % 32;
    RingReader& ring = tile.ring();
#pragma unroll
    for (int begin = 0; begin < kHeldStages; begin += kRun) {
      if (begin >= count) break;
      const std::uint32_t stages = min(kRun, count - begin);
      const StageRun run = ring.acquire_run(stages, lane);
      std::uint32_t seen = 0;
#pragma unroll
      for (int i = begin; i < smaller(begin + kRun, kHeldStages); ++i) {
        if (i >= count) break;
        const auto* stage = static_cast<const char*>(ring.data(ring.place(run.first, i - begin)));
#pragma unroll
        for (int j = 0; j < Stages::kWarpUnits; ++j) {
          // Beyond the strip's end the input is zero, so any unit will do.
          const int unit = min(static_cast<int>(tile.thread / 32 * Stages::kWarpUnits + j),
                               Stages::units_in(first + i % kPartStages) - 1);
          held[i][j] = Codes(matrix, stage + unit * matrix.unit_bytes, 0, lane);
          seen |= held[i][j].digest();
        }
      }
      ring.release_seen(run, stages, seen, lane);
    }
  }

  /// Each part has code of its own, since it picks the input's registers. This is a search by branches.
  template <int kFirst, int kCount>
  static __device__ void multiply(Sums& sums, const Held& held, const Slice& input, int slice, int part) {
    if constexpr (kCount > 1) {
      part < kFirst + kCount / 2 ? multiply<kFirst, kCount / 2>(sums, held, input, slice, part)
                                 : multiply<kFirst + kCount / 2, kCount - kCount / 2>(sums, held, input, slice, part);
    } else {
#pragma unroll
      for (int i = 0; i < kPartStages; ++i) {
        if (i >= stages_in(slice, kFirst)) break;
#pragma unroll
        for (int at = 0; at < kHeldStrips * Stages::kWarpUnits; ++at) {
          const int strip = at / Stages::kWarpUnits, j = at % Stages::kWarpUnits;
          input.accumulate(sums[strip], held[strip * kPartStages + i][j],
                           (kFirst * kPartStages + i) * Slice::kStageSteps + j * Format::kUnitSteps);
        }
      }
    }
  }
};

}  // namespace everkernel::detail
