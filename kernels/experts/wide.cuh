// The grouped product for more than 8 rows. An item is eight strips of one group. Its warps share the group's input,
// which they gather into shared memory, a chunk of 64 columns at a time.
#pragma once

#include <kernels/experts/jobs.cuh>

namespace everkernel::detail {

template <class Format>
struct WideGroupedGemm {
  using Arguments = GroupedArguments;
  using Number = typename Format::Number;
  using Stages = ExpertStages<Format>;

  static constexpr bool kCompiledApart = true;
  static constexpr int kStageCapacity = Stages::kCapacity;
  static constexpr int kBytesInFlight = kDefaultBytesInFlight * 3 / 2;
  static constexpr int kChunkSteps = 4;
  static constexpr int kChunkColumns = kChunkSteps * kBlockSide;
  /// A patch is 8 pairs, and one B operand.
  static constexpr int kPatches = kWideGroupPairs / 8;

  /// Part p of pair r is at [r][p ^ r % 8], so that ldmatrix finds 8 pairs in different banks.
  using Chunk = uint4[kWideGroupPairs][kChunkColumns / 8];

  /// Two, used in turn, so that each needs only one barrier.
  struct Shared {
    Chunk chunks[2];
  };

  struct Item {
    PairGroup group;
    int first_strip;
    int jobs;
  };

  /// SMs that run at the same time take neighbouring groups, so an expert's later groups find its weights in L2.
  template <class Visit>
  static __device__ void for_each_item(const Arguments& arguments, Tile tile, Visit visit) {
    const int strips = arguments.shape.strips;
    const unsigned each = ceil_div(strips, kJobsAtOnce);
    const unsigned items = arguments.grouped().count() * each;
#pragma unroll 1
    for (unsigned item = tile.index; item < items; item += tile.count) {
      const int first_strip = item % each * kJobsAtOnce;
      visit(Item{arguments.grouped().group(item / each), first_strip, min(kJobsAtOnce, strips - first_strip)});
    }
  }

  static __device__ void load(const Arguments& arguments, LoadingTile& tile) {
    tile.rereads = arguments.shape.rows > kWideGroupPairs;
    for_each_item(arguments, tile, [&](const Item& item) {
      const int strip = item.first_strip + min(static_cast<int>(tile.lane), item.jobs - 1);
      Stages::load(arguments, item.group.expert, strip, item.jobs, 1, tile);
    });
  }

  /// A thread's part of the input: 8 columns of two pairs in each chunk. What the group lacks is zeros.
  class Gatherer {
   public:
    __device__ Gatherer(const Arguments& arguments, const PairGroup& group, unsigned thread) : thread_(thread) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int place = thread / 8 + 32 * i;
        const int pair = arguments.grouped().sorted_pairs()[group.first + min(place, group.count - 1)];
        from_[i] = arguments.input.as<const Number>() + arguments.input_of(pair) + thread % 8 * 8;
        columns_[i] = place < group.count ? arguments.shape.columns - static_cast<int>(thread % 8 * 8) : 0;
      }
    }

    __device__ void request(uint4 (&words)[2], int column) const {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        words[i] = {};
        load_past_l1(words[i], reinterpret_cast<const uint4*>(from_[i] + column), column < columns_[i]);
      }
    }

    __device__ void store(Chunk& chunk, const uint4 (&words)[2]) const {
#pragma unroll
      for (int i = 0; i < 2; ++i) chunk[thread_ / 8 + 32 * i][thread_ % 8 ^ thread_ / 8 % 8] = words[i];
    }

   private:
    unsigned thread_;
    const Number* from_[2];
    int columns_[2];
  };

  static __device__ void run(const Arguments& arguments, StreamingTile& tile, Shared& shared) {
    for_each_item(arguments, tile, [&](const Item& item) {
      forget(tile.thread);
      float sums[kPatches][4] = {};
      multiply(sums, arguments, item, tile, shared);
      if (static_cast<int>(tile.thread / 32) < item.jobs) store(sums, arguments, item, tile.thread);
    });
  }

  /// A warp that is left over repeats the last job.
  static __device__ void multiply(float (&sums)[kPatches][4], const Arguments& arguments, const Item& item,
                                  StreamingTile& tile, Shared& shared) {
    const unsigned lane = tile.thread % 32;
    const int piece = min(static_cast<int>(tile.thread / 32), item.jobs - 1);
    const int columns = arguments.shape.units * Stages::kUnitColumns;
    const Gatherer gatherer(arguments, item.group, tile.thread);
    RingReader& ring = tile.ring();
    uint4 ahead[2][2];
    gatherer.request(ahead[0], 0);
    gatherer.request(ahead[1], kChunkColumns);
    // The item before may have ended with the first of the two chunks.
    tile.sync();
#pragma unroll 1
    for (int first = 0; first < columns; first += 2 * kChunkColumns) {
      typename Format::Codes codes;
#pragma unroll
      for (int turn = 0; turn < 2; ++turn) {
        const int column = first + turn * kChunkColumns;
        if (turn > 0 && column >= columns) break;
        gatherer.store(shared.chunks[turn], ahead[turn]);
        gatherer.request(ahead[turn], column + 2 * kChunkColumns);
        const int first_step = turn * kChunkSteps % Format::kUnitSteps;
        if (first_step == 0) {
          const StageRun stage = ring.acquire_run(1, lane);
          const std::uint32_t seen =
              Stages::read(codes, arguments, item.group.expert, ring.data(stage.first), piece, lane);
          ring.release_seen(stage, 1, seen, lane);
        }
        uint4 weights[kChunkSteps];
#pragma unroll
        for (int step = 0; step < kChunkSteps; ++step) weights[step] = codes.scaled(first_step + step);
        tile.sync();
        accumulate<0, 1>(sums, weights, shared.chunks[turn], lane);
        if (item.group.count > 8) accumulate<1, 4>(sums, weights, shared.chunks[turn], lane);
        if (item.group.count > 32) accumulate<4, kPatches>(sums, weights, shared.chunks[turn], lane);
      }
    }
  }

  /// For the patches from kBegin up to kEnd.
  template <int kBegin, int kEnd>
  static __device__ void accumulate(float (&sums)[kPatches][4], const uint4 (&weights)[kChunkSteps], const Chunk& chunk,
                                    unsigned lane) {
#pragma unroll
    for (int step = 0; step < kChunkSteps; step += 2) {
#pragma unroll
      for (int patch = kBegin; patch < kEnd; ++patch) {
        const uint4 input =
            load_matrices<4, false>(shared_address(&chunk[8 * patch + lane % 8][(2 * step + lane / 8) ^ lane % 8]));
        mma<Number>(sums[patch], weights[step], input.x, input.y);
        mma<Number>(sums[patch], weights[step + 1], input.z, input.w);
      }
    }
  }

  static __device__ void store(float (&sums)[kPatches][4], const Arguments& arguments, const Item& item,
                               unsigned thread) {
    const PairGroup& group = item.group;
    const JobOutput<Number> output(arguments, group.expert, item.first_strip + thread / 32, thread % 32);
    const std::int32_t* pairs = arguments.grouped().sorted_pairs() + group.first;
    // Registers have no run-time index, so the patches take turns at the front.
#pragma unroll 1
    for (int first = 0; first < group.count; first += 8) {
      const int place = first + thread % 4 * 2;
      const int both[2] = {place < group.count ? pairs[place] : -1, place + 1 < group.count ? pairs[place + 1] : -1};
#pragma unroll
      for (int i = 0; i < 2; ++i) output.store(both[i], sums[0][i], sums[0][2 + i]);
#pragma unroll
      for (int i = 4; i < 4 * kPatches; ++i) sums[i / 4 - 1][i % 4] = sums[i / 4][i % 4];
    }
  }
};

}  // namespace everkernel::detail
