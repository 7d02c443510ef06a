// The GEMM for up to 32 rows of tiled input, which reads each weight once. A tile is a run of strips by all rows, or
// half. Each warp takes a unit of every chunk of columns: its input goes from L2 straight into registers, some chunks
// ahead, and serves a group of strips. So the ring holds only weights, and fills while the input is awaited.
#pragma once

#include <kernels/gemm/compressed.cuh>
#include <kernels/gemm/medium_output.cuh>
#include <kernels/gemm/stage_loader.cuh>

namespace everkernel::detail {

/// A tile has up to 8 kPatches rows. One variant serves all shapes.
template <class Weights, class Format, int kPatches, bool kOnlyLogits = false>
class MediumGemm {
 public:
  using Arguments = MediumArguments<Weights, kOnlyLogits>;

 private:
  using Weight = typename Format::Number;
  using Stages = MediumStages<Format, kPatches>;
  using Output = MediumOutput<Weight, kPatches, Arguments>;
  using Matrix = StoredMatrix<Weights>;

  static constexpr int kWarpSteps = Format::kUnitSteps;
  static constexpr int kGroupStrips = Stages::kGroupStrips;
  /// Each group of strips reads the whole input, which at 32 rows outweighs quantised weights. So two tiles take the
  /// same strips and 16 rows each, and the second finds the weights in L2.
  static constexpr bool kSharesRows = Format::kScaled && kPatches == 2;
  /// The strips of a chunk whose stages are awaited together.
  static constexpr int kRunStrips = 4;
  static_assert(kRunStrips % Stages::kPieces == 0);
  static constexpr bool kIsCrowded = kPatches * kWarpSteps == 16;
  /// The strips that have no branch between them. Two compressed units would share a wait with the input's loads.
  static constexpr int kAtOnce =
      !Format::kVaries && (!kIsCrowded || (EVERKERNEL_SM90A && Format::kCodeBits == 4)) ? 2 : 1;
  static constexpr int kBatchChunks = kPatches == 1 ? 2 : 1;

  using Codes = typename Format::Codes;
  /// A warp's input for one chunk. Each word has two steps.
  struct Operands {
    uint4 of[kWarpSteps / 2][kPatches];
  };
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
    tile.rereads = shares_rows(arguments);
    Format::prefetch(arguments, tile);
    const Stages stages(Format::matrix_of(arguments), arguments.shape.units, strips);
    // A stage more in flight speeds a long stream, but a short one loses more by the slower signals of its neighbours.
    constexpr std::size_t kLongStream = 600 * 1024;
    const bool is_long = stages.bytes_left() > kLongStream;
    const int in_flight = Format::kVaries && is_long        ? stages_in_flight(4)
                          : Format::kVaries || tile.rereads ? stages_in_flight(3)
                                                            : stages_in_flight(2);
    // Other weights come sooner than they can be unpacked, so they gain nothing by looking ahead.
    load_stages<Format::kPlain>(stages, in_flight, is_long && !Format::kVaries && !tile.rereads, tile);
  }

  static __device__ void run(const Arguments& arguments, StreamingTile& tile, Shared& shared) {
    const Range strips = strips_of(arguments, tile);
    const int begin = strips.begin, end = strips.end;
    const Matrix matrix = Format::matrix_of(arguments);
    Batch next{};
    fetch(next, arguments, 0, tile);
#pragma unroll 1
    for (int first = begin; first < end; first += kGroupStrips) {
      const int members = min(kGroupStrips, end - first);
      forget(tile.thread);
      Output(arguments, first_row(arguments, tile), first, members, tile.thread, shared).prepare(first == begin);

      float sums[kGroupStrips][kPatches][4] = {};
#pragma unroll 1
      for (int chunk = kBatchChunks, left = arguments.shape.units; left > 0; chunk += kBatchChunks) {
        // A wait for one load is a wait for all, so the next batch is asked for only when this one has come.
        Batch batch = next;
        forget(tile.thread);
        const bool starts_over = left <= kBatchChunks * Stages::kChunkUnits && first + kGroupStrips < end;
        fetch(next, arguments, starts_over ? 0 : chunk, tile);
#pragma unroll 1
        for (int i = 0; i < kBatchChunks && (i == 0 || left > 0); ++i, left -= Stages::kChunkUnits) {
          const int units = min(Stages::kChunkUnits, left);
          multiply_run<0>(sums, matrix, batch.chunks[0], members, units, tile);
          if constexpr (kGroupStrips > kRunStrips) {
            if (members > kRunStrips) multiply_run<kRunStrips>(sums, matrix, batch.chunks[0], members, units, tile);
          }
#pragma unroll
          for (int later = 1; later < kBatchChunks; ++later) batch.chunks[later - 1] = batch.chunks[later];
        }
      }
      forget(tile.thread);
      Output(arguments, first_row(arguments, tile), first, members, tile.thread, shared).finish(sums, tile);
    }
  }

 private:
  static __device__ bool shares_rows(const Arguments& arguments) {
    return kSharesRows && arguments.shape.rows > 8 * kPatches;
  }
  static __device__ int first_row(const Arguments& arguments, Tile tile) {
    return shares_rows(arguments) ? tile.index % 2 * 8 * kPatches : 0;
  }

  /// With a 32-bit number, which spares the kernel a call to the 64-bit division.
  static __device__ Range strips_of(const Arguments& arguments, Tile tile) {
    if (shares_rows(arguments)) tile = {tile.index / 2, tile.count / 2};
    return tile.share(static_cast<std::uint32_t>(arguments.shape.strips));
  }

  /// Starts the loads of whatever the input has of a batch.
  static __device__ void fetch(Batch& batch, const Arguments& arguments, int first_chunk, const StreamingTile& tile) {
    const unsigned first_patch = first_row(arguments, tile) / 8, thread = tile.thread;
    const unsigned patches = kPatches == 4 || kSharesRows ? ceil_div(arguments.shape.rows, 8) : kPatches;
#pragma unroll
    for (int i = 0; i < kBatchChunks; ++i) {
      const int unit = (first_chunk + i) * Stages::kChunkUnits + thread / 32;
      const unsigned wanted = unit < arguments.shape.units ? patches - first_patch : 0;
      const uint4* from = arguments.input.template as<const uint4>() +
                          (unit * kWarpSteps * kBlockSide * patches + 32 * first_patch + thread % 32);
#pragma unroll
      for (int pair = 0; pair < kWarpSteps / 2; ++pair, from += 32 * patches) {
#pragma unroll
        for (int patch = 0; patch < kPatches; ++patch)
          load_past_l1(batch.chunks[i].of[pair][patch], from + 32 * patch, patch < wanted);
      }
    }
  }

  /// One chunk of a group's strips from kFirst on.
  template <int kFirst>
  static __device__ void multiply_run(float (&sums)[kGroupStrips][kPatches][4], const Matrix& matrix,
                                      const Operands& operands, int members, int units, StreamingTile& tile) {
    const unsigned lane = tile.thread % 32;
    const int unit = tile.thread / 32, strips = min(kRunStrips, members - kFirst);
    RingReader& ring = tile.ring();
    const std::uint32_t stages = ceil_div(strips, Stages::kPieces);
    const StageRun run = ring.acquire_run(stages, lane);
    std::uint32_t seen = 0;
#pragma unroll
    for (int some = 0; some < kRunStrips; some += kAtOnce) {
      if ((some > 0 && some >= strips) || unit >= units) break;
      // A strip that the group lacks repeats the one before, into sums that nobody reads.
      const auto unit_at = [&](int i) {
        const unsigned index = i == 0 ? some : min(some + i, strips - 1);
        const auto* stage = static_cast<const char*>(ring.data(ring.place(run.first, index / Stages::kPieces)));
        return stage + (index % Stages::kPieces * units + unit) * matrix.unit_bytes;
      };
      Codes codes[kAtOnce];
      seen |= Format::template read<kAtOnce>(codes, matrix, unit_at, lane);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) multiply(sums[kFirst + some + i], codes[i], operands);
    }
    ring.release_seen(run, stages, seen, lane);
  }

  static __device__ void multiply(float (&sums)[kPatches][4], const Codes& codes, const Operands& operands) {
    constexpr int kRun = Format::kGroupSteps;
    // An mma waits for the one whose sums it takes.
    constexpr int kChains = kPatches == 1 && kRun == 8 ? 2 : 1;
#pragma unroll
    for (int first = 0; first < kWarpSteps; first += kRun) {
      float products[kChains][kPatches][4] = {};
#pragma unroll
      for (int step = first; step < first + kRun; ++step) {
        const uint4 weights = codes.unscaled(step);
#pragma unroll
        for (int patch = 0; patch < kPatches; ++patch) {
          const uint4 both = operands.of[step / 2][patch];
          mma<Weight>(Format::kScaled ? products[step % kChains][patch] : sums[patch], weights,
                      step % 2 == 0 ? both.x : both.z, step % 2 == 0 ? both.y : both.w);
        }
      }
      const float2 scales = codes.scales(first);
#pragma unroll
      for (int i = 0; Format::kScaled && i < 4 * kPatches * kChains; ++i) {
        sums[i / 4 / kChains][i % 4] +=
            products[i / 4 % kChains][i / 4 / kChains][i % 4] * (i % 4 < 2 ? scales.x : scales.y);
      }
    }
  }
};

}  // namespace everkernel::detail
