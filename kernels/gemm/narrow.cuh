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
template <class Weights, class Format, class Input, bool kOneRow, int kInputs, bool kNorm, bool kMatches = false>
struct NarrowGemm {
  using Arguments = NarrowArguments<Weights>;
  static constexpr bool kCompiledApart = true;
  static constexpr int kUnits = ceil_div(kInputs, Format::kUnitSteps* kBlockSide);
  using Slice = InputSlice<Format, Input, kOneRow, kInputs, kNorm, kMatches>;
  using Stages = NarrowStages<Format, Slice, kUnits>;
  using Codes = typename Format::Codes;
  using Matrix = StoredMatrix<Weights>;

  static constexpr int kStageCapacity = Stages::kCapacity;
  static constexpr int kSliceStages = Slice::kSliceStages, kSlices = Slice::kSlices;

  /// For the input and the held stages together.
  static constexpr int kRegisters = EVERKERNEL_SM90A ? 128 : 72;
  static constexpr int kStageRegisters = Format::kScaled ? 24 : 16;
  static constexpr bool kReadsEarly = kOneRow && kSlices == 1 && Slice::kRegisters + kStageRegisters <= kRegisters;
  static constexpr int kRoom = kReadsEarly ? (kRegisters - Slice::kRegisters) / kStageRegisters
                               : EVERKERNEL_SM90A && !Format::kScaled ? (kMatches ? 2 : 4)
                                                                      : 1;
  /// Never 5, since they are read in pairs, or 3 at once. A long strip is a steady stream, and needs no more than 4.
  static constexpr int kMostHeld = Format::kScaled                    ? smaller(kRoom, 2)
                                   : kRoom >= 6 && kSliceStages <= 12 ? 6
                                                                      : smaller(kRoom, 4);
  static constexpr bool kMoreRegisters = kMostHeld > 1;
  /// What is held is a part of one strip's slice, or some whole strips.
  static constexpr int kParts = ceil_div(kSliceStages, kMostHeld);
  static constexpr int kPartStages = ceil_div(kSliceStages, kParts) == 5 ? kMostHeld : ceil_div(kSliceStages, kParts);
  static constexpr int kHeldStrips = kReadsEarly ? smaller(4, larger(1, kMostHeld / kSliceStages)) : 1;
  static constexpr int kHeldStages = kHeldStrips * kPartStages;
  static constexpr bool kIsEven = Slice::kStages % kSliceStages == 0 && kSliceStages % kPartStages == 0;
  /// So many stages have no branch between them.
  static constexpr int kAtOnce = kHeldStages % 2 == 0 ? 2 : kHeldStages;
  using Held = Codes[kHeldStages * Stages::kWarpUnits];
  /// Several rows hold one strip at a time, and only they have several chains.
  using Sums = float4[kHeldStrips * Slice::kChains];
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
    tile.rereads = !kOneRow && arguments.shape.rows > kNarrowRows;
    // The gains were last used a step ago, and `run` needs them first of all. The first tiles fetch a line to a lane.
    const std::uint32_t gain = (tile.index * 32 + tile.lane) * (kCacheLine / sizeof(float));
    if (kNorm && gain < kInputs) prefetch_to_l2(&arguments.norm[gain]);

    Format::prefetch(arguments, tile);
    // Compressed stages are smaller. Several rows' polls are slowed more by what is in flight.
    constexpr int kInFlight = stages_in_flight(Format::kVaries ? (kOneRow ? 4 : 3) : 2);
    const int row_tiles = kOneRow ? 1 : ceil_div(arguments.shape.rows, kNarrowRows);
    const Stages stages(Format::matrix_of(arguments), share.begin, share.end);
    load_stages<false>(stages, row_tiles * kInFlight, !Format::kVaries, tile);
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
          for (int part = 0; part < kParts && (kGroup == 1 || (member < members && stages_in(slice, part) > 0));
               ++part) {
            // Or the loops would keep more conditions than there are registers for them.
            forget(tile.thread);
            if constexpr (Format::kVaries) make_opaque(matrix.unit_bytes);
            Held held;
            const int strips = kHeldStrips == 1 ? 1 : min(kHeldStrips, share.end - first);
            __builtin_assume(strips > 0);
            take(held, matrix, slice * kSliceStages + part * kPartStages, strips * stages_in(slice, part), tile);
            if (kReadsEarly && first == share.begin && part == 0) input.prepare(tile);
            multiply<0, kParts>(sums[0], held, input, slice, part);
          }
          if constexpr (kMatches) Slice::end_slice(sums[0]);
          rotate(sums);
        }
      }
      forget(tile.thread), make_opaque(share.begin);
      if (first == share.begin) input.end_first_pass();
#pragma unroll 1
      for (int member = 0; member < members; ++member) {
        const auto scale = [&](int row) { return input.late_scale(row); };
        if constexpr (kMatches) {
          output.finish(arguments, first + member, {Slice::total_of(sums[0])}, tile, scale);
        } else {
          output.finish(arguments, first + member, sums[0], tile, scale);
        }
        rotate(sums);
      }
    }
  }

  /// Registers have no run-time index, so the members take turns at the front.
  template <int kGroup>
  static __device__ void rotate(Sums (&sums)[kGroup]) {
#pragma unroll
    for (int chain = 0; chain < Slice::kChains; ++chain) {
      const float4 front = sums[0][chain];
#pragma unroll
      for (int i = 1; i < kGroup; ++i) sums[i - 1][chain] = sums[i][chain];
      sums[kGroup - 1][chain] = front;
    }
  }

  static __device__ int stages_in(int slice, int part) {
    const int of_slice =
        Slice::kStages % kSliceStages == 0 ? kSliceStages : min(kSliceStages, Slice::kStages - slice * kSliceStages);
    return kIsEven ? kPartStages : min(kPartStages, of_slice - part * kPartStages);
  }

  /// The next `count` stages, of which the first is stage `first` of its strip.
  static __device__ void take(Held& held, const Matrix& matrix, int first, int count, StreamingTile& tile) {
    if (tile.stages() >= kHeldStages + 4 || kHeldStages <= kAtOnce)
      return take_run<0, kHeldStages>(held, matrix, first, count, tile);
    take_run<0, kAtOnce>(held, matrix, first, count, tile);
    if constexpr (kHeldStages > 2 && kAtOnce == 2) take_run<2, 4>(held, matrix, first, count, tile);
    if constexpr (kHeldStages > 4) take_run<4, 6>(held, matrix, first, count, tile);
  }

  /// Those from kBegin up to kEnd, with one wait and one release.
  template <int kBegin, int kEnd>
  static __device__ void take_run(Held& held, const Matrix& matrix, int first, int count, StreamingTile& tile) {
    constexpr int kWarpUnits = Stages::kWarpUnits;
    const unsigned lane = tile.thread % 32;
    const int stages = max(min(kEnd, count) - kBegin, 0);
    RingReader& ring = tile.ring();
    const StageRun run = ring.acquire_run(stages, lane);
    std::uint32_t seen = 0;
#pragma unroll
    for (int begin = kBegin; begin < kEnd; begin += kAtOnce) {
      // Any unit will do beyond the strip's end, where the input is zero, or for a stage whose sums nobody takes.
      const auto unit_at = [&](int i) {
        const int index = i < kWarpUnits || (kPartStages % kAtOnce == 0 && kIsEven)
                              ? begin + i / kWarpUnits
                              : min(begin + i / kWarpUnits, count - 1);
        const int unit = min(static_cast<int>(tile.thread / 32 * kWarpUnits + i % kWarpUnits),
                             Stages::units_in(first + index % kPartStages) - 1);
        return static_cast<const char*>(ring.data(ring.place(run.first, index - kBegin))) + unit * matrix.unit_bytes;
      };
      Codes* codes = held + begin * kWarpUnits;
      if (begin == 0 || begin < count) {
        seen |= Format::template read<kAtOnce * kWarpUnits>(codes, matrix, unit_at, lane);
      } else {
#pragma unroll
        for (int i = 0; i < kAtOnce * kWarpUnits; ++i) codes[i] = Codes::blank();
      }
    }
    ring.release_seen(run, stages, seen, lane);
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
          input.accumulate(sums + strip, held[(strip * kPartStages + i) * Stages::kWarpUnits + j],
                           (kFirst * kPartStages + i) * Slice::kStageSteps + j * Format::kUnitSteps);
        }
      }
    }
  }
};

}  // namespace everkernel::detail
