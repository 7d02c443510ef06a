// The GEMM for up to 32 rows of tiled input, which reads each weight once. A tile is a run of strips by all rows. Each
// warp takes a unit of every chunk of columns: its input goes from L2 straight into registers, some chunks ahead,
// and serves a group of strips. So the ring holds only weights, and fills while the input is awaited.
#pragma once

#include <kernels/gemm/compressed.cuh>
#include <kernels/gemm/medium_output.cuh>
#include <kernels/gemm/stage_loader.cuh>

namespace everkernel::detail {

/// For up to 8 kPatches rows. One variant serves all shapes.
template <class Weights, class Format, int kPatches, bool kOnlyLogits = false>
class MediumGemm {
 public:
  using Arguments = MediumArguments<Weights, kOnlyLogits>;

 private:
  using Weight = typename Format::Number;
  using Stages = MediumStages<Format, kPatches>;
  using Shape = MediumShape<Format, kPatches>;
  using Output = MediumOutput<Format, kPatches, Arguments>;
  using Matrix = StoredMatrix<Weights>;

  static constexpr int kWarpSteps = Format::kUnitSteps;
  static constexpr int kWarpPatches = Shape::kWarpPatches;
  static constexpr int kGroupStrips = Shape::kGroupStrips;
  /// The strips of a chunk whose stages are awaited together, and those that have no branch between them.
  static constexpr int kRunStrips = smaller(kGroupStrips, 4 * Stages::kPieces);
  static constexpr bool kIsCrowded = kWarpPatches * kWarpSteps == 16;
  static constexpr int kAtOnce =
      (Format::kScaled ? EVERKERNEL_SM90A || !kIsCrowded : Format::kPlain && !kIsCrowded) ? 2 : 1;
  static constexpr int kBatchChunks = kPatches == 1 ? 2 : 1;

  using Codes = typename Format::template Codes<kWarpSteps>;
  /// A warp's input for one chunk. Each word has two steps.
  using Operands = uint4[kWarpSteps / 2][kWarpPatches];
  struct Batch {
    Operands chunks[kBatchChunks];
  };

 public:
  using Shared = typename Output::Shared;
  static constexpr bool kCompiledApart = true;
  static constexpr bool kMoreRegisters = !Format::kPlain && kIsCrowded;
  static constexpr int kStageCapacity = Stages::kCapacity;

  static __device__ void load(const Arguments& arguments, LoadingTile& tile) {
    const Range strips = strips_of(arguments, tile);
    // The gains were last used a step ago.
    const std::uint32_t gain = strips.begin * kBlockSide + tile.lane * kBlockSide;
    if (gain < strips.end * kBlockSide && gain < arguments.next_norm.size()) prefetch_to_l2(&arguments.next_norm[gain]);
    const Stages stages(Format::matrix_of(arguments), arguments.shape.units, strips);
    // A stage more in flight speeds a long stream, but a short one loses more by the slower signals of its neighbours.
    constexpr std::size_t kLongStream = 600 * 1024;
    // Quantised weights come sooner than they can be unpacked, so they gain nothing by looking ahead.
    load_stages<!Format::kScaled>(stages, stages.bytes_left() > kLongStream ? Stages::kCapacity : 0, tile);
  }

  static __device__ void run(const Arguments& arguments, StreamingTile& tile, Shared& shared) {
    const Range strips = strips_of(arguments, tile);
    const int begin = strips.begin, end = strips.end;
    const Matrix matrix = Format::matrix_of(arguments);
    Batch next{};
    fetch(next, arguments, 0, tile.thread);
#pragma unroll 1
    for (int first = begin; first < end; first += kGroupStrips) {
      const int members = min(kGroupStrips, end - first);
      forget(tile.thread);
      Output(arguments, first, members, tile.thread, shared).prepare(first == begin);

      float sums[kGroupStrips][kWarpPatches][4] = {};
#pragma unroll 1
      for (int chunk = 0, left = arguments.shape.units; left > 0; chunk += kBatchChunks) {
        // A wait for one load is a wait for all, so the next batch is asked for only when this one has come.
        const Batch batch = next;
        if (kIsCrowded) forget(tile.thread);
        const bool starts_over = left <= kBatchChunks * Stages::kChunkUnits && first + kGroupStrips < end;
        fetch(next, arguments, starts_over ? 0 : chunk + kBatchChunks, tile.thread);
#pragma unroll
        for (int i = 0; i < kBatchChunks; ++i, left -= Stages::kChunkUnits) {
          if (i == 0 || left > 0)
            multiply_chunk(sums, matrix, batch.chunks[i], members, min(Stages::kChunkUnits, left), tile);
        }
      }
      forget(tile.thread);
      Output(arguments, first, members, tile.thread, shared).finish(sums, tile);
    }
  }

 private:
  /// With a 32-bit number, which spares the kernel a call to the 64-bit division.
  static __device__ Range strips_of(const Arguments& arguments, Tile tile) {
    return tile.share(static_cast<std::uint32_t>(arguments.shape.strips));
  }

  static __device__ void fetch(Batch& batch, const Arguments& arguments, int first_chunk, std::uint32_t thread) {
#pragma unroll
    for (int i = 0; i < kBatchChunks; ++i) fetch(batch.chunks[i], arguments, first_chunk + i, thread);
  }

  /// Starts the loads of whatever the input has of a chunk.
  static __device__ void fetch(Operands& operands, const Arguments& arguments, int chunk, std::uint32_t thread) {
    const int unit = chunk * Stages::kChunkUnits + thread / 32 % Shape::kTeamWarps;
    const unsigned first_patch = thread / 32 / Shape::kTeamWarps * kWarpPatches;
    const unsigned patches = kPatches <= 2 ? kPatches : ceil_div(arguments.shape.rows, 8);
    const unsigned wanted = unit < arguments.shape.units ? patches - first_patch : 0;
    const uint4* from = arguments.input.template as<const uint4>() +
                        (unit * kWarpSteps * kBlockSide * patches + 32 * first_patch + thread % 32);
#pragma unroll
    for (int half = 0; half < kWarpSteps / 2; ++half, from += 32 * patches) {
#pragma unroll
      for (int patch = 0; patch < kWarpPatches; ++patch)
        load_past_l1(operands[half][patch], from + 32 * patch, patch < wanted);
    }
  }

  static __device__ void multiply_chunk(float (&sums)[kGroupStrips][kWarpPatches][4], const Matrix& matrix,
                                        const Operands& operands, int members, int units, StreamingTile& tile) {
    const unsigned lane = tile.thread % 32;
    const int unit = tile.thread / 32 % Shape::kTeamWarps;
    RingReader& ring = tile.ring();
#pragma unroll
    for (int first = 0; first < kGroupStrips; first += kRunStrips) {
      if (first >= members) break;
      const std::uint32_t stages = ceil_div(min(kRunStrips, members - first), Stages::kPieces);
      const StageRun run = ring.acquire_run(stages, lane);
      std::uint32_t seen = 0;
#pragma unroll
      for (int some = 0; some < kRunStrips; some += kAtOnce) {
        if (first + some >= members || unit >= units) break;
          // A strip that the group lacks repeats the one before, into sums that nobody reads.
#pragma unroll
        for (int strip = some; strip < some + kAtOnce; ++strip) {
          const unsigned index = strip == some ? strip : min(strip, members - first - 1);
          const auto* stage = static_cast<const char*>(ring.data(ring.place(run.first, index / Stages::kPieces)));
          const Codes codes(matrix, stage + (index % Stages::kPieces * units + unit) * matrix.unit_bytes, 0, lane);
          multiply(sums[first + strip], codes, operands);
          seen |= codes.digest();
        }
      }
      ring.release_seen(run, stages, seen, lane);
    }
  }

  static __device__ void multiply(float (&sums)[kWarpPatches][4], const Codes& codes, const Operands& operands) {
    constexpr int kRun = Format::kGroupSteps;
    // An mma waits for the one whose sums it takes.
    constexpr int kChains = kWarpPatches == 1 && kRun == 8 ? 2 : 1;
#pragma unroll
    for (int first = 0; first < kWarpSteps; first += kRun) {
      float products[kChains][kWarpPatches][4] = {};
#pragma unroll
      for (int step = first; step < first + kRun; ++step) {
        const uint4 weights = codes.unscaled(step);
#pragma unroll
        for (int patch = 0; patch < kWarpPatches; ++patch) {
          const uint4 both = operands[step / 2][patch];
          mma<Weight>(Format::kScaled ? products[step % kChains][patch] : sums[patch], weights,
                      step % 2 == 0 ? both.x : both.z, step % 2 == 0 ? both.y : both.w);
        }
      }
      const float2 scales = codes.scales(first);
#pragma unroll
      for (int i = 0; Format::kScaled && i < 4 * kWarpPatches * kChains; ++i) {
        sums[i / 4 / kChains][i % 4] +=
            products[i / 4 % kChains][i / 4 / kChains][i % 4] * (i % 4 < 2 ? scales.x : scales.y);
      }
    }
  }
};

}  // namespace everkernel::detail
