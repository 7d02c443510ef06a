// The grouped product for up to 8 rows, whose time is that of reading the chosen weights. All warps share each job, and
// take its units in turn. The input in their registers is that of 8 neighbours among the sorted pairs, so one fetch
// serves several groups.
#pragma once

#include <kernels/experts/narrow_input.cuh>
#include <kernels/experts/narrow_output.cuh>
#include <kernels/gemm/stage_loader.cuh>

namespace everkernel::detail {

/// kSlots is `narrow_slots`.
template <class Format, int kSlots>
struct NarrowGroupedGemm {
  using Arguments = NarrowGroupedArguments;
  using Stages = JobStages<Format>;
  using Input = PairInput<Format, kSlots>;

  static constexpr bool kCompiledApart = true;
  static constexpr int kStageCapacity = Stages::kUnits * Format::kMostUnitBytes;
  /// A warp unpacks so many units side by side.
  static constexpr int kAtOnce = kSlots % 2 == 0 ? 2 : kSlots;
  /// Whether a strip may have more units than the registers have input for.
  static constexpr bool kMaySlice = kSlots == narrow_slots(1 << 20, Format::kUnitSteps* kBlockSide);

  struct alignas(4) Group {
    std::uint16_t expert;
    std::uint8_t first;
    std::uint8_t count;
  };
  static_assert(kMostNarrowPairs <= 256 && kStreamingThreads % kMostNarrowPairs == 0);

  /// It has a copy of the Grouping, since each of a job's loads from there would wait for the one before.
  struct Shared {
    JobSums sums;
    Group groups[kMostNarrowPairs + 1];  // A job looks one ahead.
    std::uint8_t pairs[kMostNarrowPairs];
  };

  // More would leave a GPU with 99 KiB no ring of four NVFP4 stages.
  static_assert(sizeof(Shared) <= 17664);

  static __device__ void load(const Arguments& arguments, LoadingTile& tile) {
    const auto groups = arguments.grouped();
    // These come with the number of groups, and not after it.
    const int early = groups.group(min(static_cast<int>(tile.lane), groups.pairs - 1)).expert;
    // More than the usual bytes, since the ring is empty when the experts become known. Much more would delay
    // the hand-offs, which count most for a single row.
    const int units = arguments.shape.units;
    const std::uint32_t stage_units = quotient(units, ceil_div(units, Stages::kUnits));
    const std::uint32_t in_flight = quotient(kDefaultBytesInFlight / 4 * (arguments.shape.rows == 1 ? 5 : 6),
                                             stage_units * Format::matrix_of(arguments).unit_bytes);
    for_each_pass(arguments, groups.count(), tile, [&](const JobPass& pass) {
      const int expert = pass.group < 32 ? __shfl_sync(0xFFFFFFFF, early, pass.group) : groups.group(pass.group).expert;
      load_stages<false>(Stages(arguments, pass, expert), max(in_flight, 2U), false, tile);
    });
  }

  static __device__ void run(const Arguments& arguments, StreamingTile& tile, Shared& shared) {
    const auto groups = arguments.grouped();
    const int count = groups.count(), sorted = groups.sorted_count();
    const int place = tile.thread % kMostNarrowPairs, own = min(place, groups.pairs - 1);
    const PairGroup copied = groups.group(own);
    shared.pairs[place] = groups.sorted_pairs()[own];
    shared.groups[place] = {static_cast<std::uint16_t>(copied.expert), static_cast<std::uint8_t>(copied.first),
                            static_cast<std::uint8_t>(copied.count)};
    NarrowJobOutput<typename Format::Number> output(arguments, shared.sums, tile);
    output.prepare();
    tile.sync();

    // Each job would otherwise read these anew.
    const int units = arguments.shape.units;
    const std::uint32_t unit_bytes = Format::matrix_of(arguments).unit_bytes;
    Input input;
    int window = -kNarrowRows;  // The first of the sorted pairs that `input` has.
    for_each_pass(arguments, count, tile, [&](JobPass pass) {
      output.begin_pass(pass);
      if (!arguments.bias.empty()) prefetch_biases(arguments, pass, shared, tile.thread);
#pragma unroll 1
      do {
        Group next = shared.groups[pass.group];
#pragma unroll 1
        while (pass.jobs > 0 && output.has_room(next.count)) {
          const PairGroup group{next.expert, next.first, next.count};
          const int strip = pass.strip;
          pass.advance();
          next = shared.groups[pass.group];
          float sums[4] = {};
          int unit = 0;
#pragma unroll 1
          do {
            const bool is_held = group.first >= window && group.first + group.count <= window + kNarrowRows;
            if (!is_held || (kMaySlice && units > Input::kSliceUnits)) {
              window = group.first;
              const int at = window + tile.thread % 32 / 4;
              input.fetch(arguments, at < sorted ? shared.pairs[at] : -1, unit, tile.thread);
            }
            const ExpertMatrix expert(arguments, group.expert);
            multiply(sums, {expert.weights, Format::kVaries ? unit_bytes : Format::kMostUnitBytes}, input, units - unit,
                     tile);
            unit += Input::kSliceUnits;
          } while (kMaySlice && unit < units);
#pragma unroll
          for (float& sum : sums) sum *= Input::kGain;
          output.add_job(sums, strip, group, window);
        }
        output.flush(pass, shared.pairs);
      } while (pass.jobs > 0);
      output.end_pass(pass);
    });
  }

  /// They come from DRAM, and a flush waits for them. A thread takes a job.
  static __device__ void prefetch_biases(const Arguments& arguments, const JobPass& pass, const Shared& shared,
                                         unsigned thread) {
    if (thread >= pass.jobs) return;
    const GroupedShape& shape = arguments.shape;
    const unsigned further = quotient(pass.strip + thread, pass.strips);
    const int strip = pass.first_strip + pass.strip + thread - further * pass.strips;
    const float* bias =
        arguments.bias_of(shared.groups[pass.group + further].expert) + strip * (shape.gated ? 8 : kBlockSide);
    prefetch_to_l2(bias);
    if (shape.gated) prefetch_to_l2(bias + shape.outputs);
  }

  /// One slice of a strip, which has `units` from there on.
  static __device__ void multiply(float (&sums)[4], const StoredMatrix<In<void>>& matrix, const Input& input, int units,
                                  StreamingTile& tile) {
    const unsigned lane = tile.thread % 32;
    RingReader& ring = tile.ring();
#pragma unroll
    for (int slot = 0; slot < kSlots; slot += kAtOnce) {
      const int left = min(units - slot * kComputeWarps, kAtOnce * kComputeWarps);
      if (slot > 0 && left <= 0) break;
      const unsigned stages = (left + Stages::kUnits - 1U) / Stages::kUnits;
      const StageRun run = ring.acquire_run(stages, lane);
      // Any unit will do beyond the strip's end, where the input is zero.
      const auto unit_at = [&](int i) {
        const unsigned unit = min(i * kComputeWarps + tile.thread / 32, left - 1U);
        return static_cast<const char*>(ring.data(ring.place(run.first, unit / Stages::kUnits))) +
               unit % Stages::kUnits * matrix.unit_bytes;
      };
      typename Format::Codes codes[kAtOnce];
      ring.release_seen(run, stages, Format::template read<kAtOnce>(codes, matrix, unit_at, lane), lane);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) input.accumulate(sums, codes[i], slot + i);
    }
  }
};

}  // namespace everkernel::detail
