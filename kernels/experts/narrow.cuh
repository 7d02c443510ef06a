// The grouped product for up to 8 rows, whose time is that of reading the chosen weights.
//
// Without gates, the tiles share all jobs evenly. With gates, a tile takes some strips of every group instead. It then
// has all terms of its outputs, and adds them up itself.
#pragma once

#include <kernels/experts/narrow_input.cuh>

namespace everkernel::detail {

template <class Format>
struct NarrowGroupedGemm {
  using Arguments = GroupedArguments;
  using Number = typename Format::Number;
  using Stages = ExpertStages<Format>;
  using Input = PairInput<Number>;

  static constexpr bool kCompiledApart = true;
  static constexpr int kStageCapacity = Stages::kCapacity;
  /// The ring is empty when the experts become known.
  static constexpr int kBytesInFlight = kDefaultBytesInFlight * 3 / 2;
  static constexpr int kBatchUnits = Input::kSteps / Format::kUnitSteps;

  struct Shared {
    float terms[kMostNarrowPairs][kBlockSide];  // [strip of the pass][pair]
  };

  /// The jobs from `begin` to `end`, among those of some strips of each group.
  struct Pass {
    int first_strip;
    int strips;
    int begin;
    int end;

    __device__ int group_of(int job) const { return static_cast<unsigned>(job) / strips; }
    __device__ int strip_of(int job) const { return first_strip + static_cast<unsigned>(job) % strips; }
  };

  template <class Visit>
  static __device__ void for_each_pass(const Arguments& arguments, Tile tile, Visit visit) {
    const GroupedShape& shape = arguments.shape;
    const int groups = arguments.grouped().count();
    const bool mixes = !arguments.gates.empty();
    const Range share = tile.share(static_cast<std::uint32_t>(mixes ? shape.strips : groups * shape.strips));
    const int end = share.end;
    const int most = mixes ? kMostNarrowPairs / (shape.rows * shape.choices) : end;
#pragma unroll 1
    for (int first = share.begin; first < end; first += most) {
      const int strips = min(most, end - first);
      visit(mixes ? Pass{first, strips, 0, groups * strips} : Pass{0, shape.strips, first, end});
    }
  }

  /// The units of each job in a stage: a power of two, so that no stage reaches into the next batch.
  static __device__ int span_of(int jobs) {
    return min(kBatchUnits, 4 * jobs <= Stages::kUnits ? 4 : 2 * jobs <= Stages::kUnits ? 2 : 1);
  }

  static __device__ void load(const Arguments& arguments, LoadingTile& tile) {
    for_each_pass(arguments, tile, [&](const Pass& pass) {
#pragma unroll 1
      for (int first = pass.begin; first < pass.end; first += kJobsAtOnce) {
        const int jobs = min(kJobsAtOnce, pass.end - first);
        const int job = first + min(static_cast<int>(tile.lane), jobs - 1);
        const int expert = arguments.grouped().group(pass.group_of(job)).expert;
        Stages::load(arguments, expert, pass.strip_of(job), jobs, span_of(jobs), tile);
      }
    });
  }

  static __device__ void run(const Arguments& arguments, StreamingTile& tile, Shared& shared) {
    const bool mixes = !arguments.gates.empty();
    if (mixes) {
      // A choice of none has no job.
      for (int i = tile.thread; i < kMostNarrowPairs * kBlockSide; i += kStreamingThreads) {
        shared.terms[i / kBlockSide][i % kBlockSide] = 0;
      }
    }
    for_each_pass(arguments, tile, [&](const Pass& pass) {
      std::uint32_t residual = 0;
      if (mixes) {
        const int index = output_index(arguments, pass, tile.thread);
        poll(residual, arguments.residual.data() + index, index >= 0 && !arguments.residual.empty());
        tile.sync();
      }
#pragma unroll 1
      for (int first = pass.begin; first < pass.end; first += kJobsAtOnce) do_job(arguments, pass, first, tile, shared);
      if (mixes) mix(arguments, pass, residual, tile, shared);
    });
  }

  /// A warp that is left over repeats the last job, for no pairs.
  static __device__ void do_job(const Arguments& arguments, const Pass& pass, int first, StreamingTile& tile,
                                Shared& shared) {
    forget(tile.thread);
    const int lane = tile.thread % 32;
    const int warp = tile.thread / 32;
    const int jobs = min(kJobsAtOnce, pass.end - first);
    const int piece = min(warp, jobs - 1);
    const int strip = pass.strip_of(first + piece);
    const auto groups = arguments.grouped();
    const PairGroup group = groups.group(pass.group_of(first + piece));
    const auto pair_at = [&](int place) {
      return warp < jobs && place < group.count ? groups.sorted_pairs()[group.first + place] : -1;
    };
    const int pairs[2] = {pair_at(lane % 4 * 2), pair_at(lane % 4 * 2 + 1)};
    Input input(arguments, pair_at(lane / 4), lane);
    const JobOutput<Number> output(arguments, group.expert, strip, lane);
    const bool mixes = !arguments.gates.empty();
    float gates[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) gates[i] = mixes && pairs[i] >= 0 ? arguments.gates[pairs[i]] : 0;

    float sums[4] = {};
    multiply(sums, arguments, input, group.expert, piece, span_of(jobs), tile);

#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (!mixes) {
        output.store(pairs[i], sums[i], sums[2 + i]);
      } else if (pairs[i] >= 0) {
        const float2 both = output.values(sums[i], sums[2 + i]);
        float* terms = shared.terms[(strip - pass.first_strip) * groups.pairs + pairs[i]];
        terms[lane / 4] = gates[i] * both.x;
        terms[lane / 4 + 8] = gates[i] * both.y;
      }
    }
  }

  /// The warp's strip is piece `piece` of each stage.
  static __device__ void multiply(float (&sums)[4], const Arguments& arguments, Input& input, int expert, int piece,
                                  int span, StreamingTile& tile) {
    const unsigned lane = tile.thread % 32;
    RingReader& ring = tile.ring();
#pragma unroll 1
    for (int left = arguments.shape.units; left > 0; left -= kBatchUnits) {
      uint2 operands[Input::kSteps];
      input.take(operands);
      StageRun stage{};
      std::uint32_t seen = 0;
#pragma unroll
      for (int unit = 0; unit < kBatchUnits; ++unit) {
        if (unit >= left) break;
        const int within = unit & (span - 1);
        const int piece_units = min(span, left - (unit - within));
        if (within == 0) stage = ring.acquire_run(1, lane);
        typename Format::Codes codes;
        seen |= Stages::read(codes, arguments, expert, ring.data(stage.first), piece * piece_units + within, lane);
        if (within == piece_units - 1) ring.release_seen(stage, 1, seen, lane);
        accumulate(sums, codes, operands + unit * Format::kUnitSteps);
      }
    }
  }

  static __device__ void accumulate(float (&sums)[4], const typename Format::Codes& codes, const uint2* operands) {
#pragma unroll
    for (int first = 0; first < Format::kUnitSteps; first += Format::kGroupSteps) {
      float product[4] = {};
#pragma unroll
      for (int step = first; step < first + Format::kGroupSteps; ++step) {
        mma<Number>(product, codes.unscaled(step), operands[step].x, operands[step].y);
      }
      const float2 scales = codes.scales(first);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] += product[i] * (i < 2 ? scales.x : scales.y);
    }
  }

  /// The items of a pass are [row][strip][column]. It is negative for one that is no output.
  static __device__ int output_index(const Arguments& arguments, const Pass& pass, unsigned item) {
    const GroupedShape& shape = arguments.shape;
    const int row = item / (pass.strips * kBlockSide);
    const int column = pass.first_strip * kBlockSide + item % (pass.strips * kBlockSide);
    const bool is_output = row < GemmShape{shape.rows}.live_rows(arguments.live_rows) && column < shape.outputs;
    return is_output ? row * shape.outputs + column : -1;
  }

  /// `residual` is that of the thread's first item, or 0.
  static __device__ void mix(const Arguments& arguments, const Pass& pass, std::uint32_t residual, StreamingTile& tile,
                             const Shared& shared) {
    const GroupedShape& shape = arguments.shape;
    const unsigned width = pass.strips * kBlockSide;
    tile.sync();
#pragma unroll 1
    for (unsigned item = tile.thread; item < shape.rows * width; item += kStreamingThreads) {
      const int index = output_index(arguments, pass, item);
      if (index >= 0) {
        if (residual == 0 && !arguments.residual.empty()) {
          tile.wait_until([&] {
            poll(residual, arguments.residual.data() + index);
            return residual != 0 || !arguments.residual.polled();
          });
        }
        const int first = (item % width / kBlockSide * shape.rows + item / width) * shape.choices;
        float sum = 0;
#pragma unroll 4
        for (int choice = 0; choice < shape.choices; ++choice) sum += shared.terms[first + choice][item % kBlockSide];
        hand(arguments.output.as<float>() + index, __uint_as_float(residual) + sum, shape.hands_off);
      }
      residual = 0;
    }
    __syncwarp();
  }
};

}  // namespace everkernel::detail
