// A team sorts one range, least significant digit first.
#pragma once

#include <everkernel/sort/drain.cuh>
#include <everkernel/sort/histogram.cuh>
#include <everkernel/sort/tile.cuh>

namespace everkernel::detail::sort {

template <class C>
class RangeSort {
 public:
  // One block can keep this many items in shared memory from the first pass to the last.
  static constexpr U32 kLocalItems = C::kHalf / (C::kHeldBatch * C::kThreads) * (C::kHeldBatch * C::kThreads);

  __device__ __forceinline__ RangeSort(typename C::Shared& shared, typename C::Team& team)
      : shared_(shared), job_(shared.job), team_(team) {}

  // The last stores are followed by no barrier.
  __device__ __forceinline__ void run() {
    const U64 count = job_.end - job_.begin;
    if (team_.size() == 1 && count <= kLocalItems && job_.order.digits() > 0) return sort_locally();

    const bool held = count <= U64(team_.size()) * (C::kHeldItems * C::kThreads);
    const int items = held ? held_items(count) : streamed_items(count);
    U32 places = (1U << job_.order.digits()) - 1;
    if (!held) places = take_histogram<C>(shared_, team_, job_.in.keys + job_.begin, count, job_.order);

    // Passes alternate between two arrays and end in the output, so an odd number cannot start there.
    const Arrays* from = &job_.in;
    const bool in_place = from->keys == job_.out.keys || (C::kHasValues && from->values == job_.out.values);
    if (places == 0 || (in_place && __popc(places) % 2 == 1)) {
      copy(*from, places == 0 ? job_.out : job_.spare);
      if (places == 0) return;
      from = &job_.spare;
      team_.sync();
    }
#pragma unroll 1
    while (true) {
      const int place = __ffs(places) - 1;
      places &= places - 1;
      const Arrays* to = __popc(places) % 2 == 0 ? &job_.out : &job_.spare;
      if (held) {
        held_pass(*from, *to, job_.order.digit(place), items);
      } else {
        streamed_pass(*from, *to, place, items);
      }
      if (places == 0) return;
      from = to;
      team_.sync();
    }
  }

 private:
  using Arrays = typename C::Arrays;
  using Digit = typename C::Digit;

  __device__ __forceinline__ int held_items(U32 count) const {
    return ceil_div(count, team_.size() * C::kHeldBatch * C::kThreads) * C::kHeldBatch;
  }

  // The fewest items per thread, in whole batches, that need no more rounds than the most.
  __device__ __forceinline__ int streamed_items(U64 count) const {
    constexpr U32 kMostBatches = C::kStreamedItems / C::kStreamedBatch;
    const U32 batch = team_.size() * C::kStreamedBatch * C::kThreads;
    const U32 batches = least<U64>(ceil_div<U64>(count, batch), kMostBatches << 16);
    return ceil_div(batches, ceil_div(batches, kMostBatches)) * C::kStreamedBatch;
  }

  __device__ __forceinline__ int tile_size(U64 begin, int items) const {
    return begin < job_.end ? least<U64>(job_.end - begin, items * C::kThreads) : 0;
  }

  __device__ __forceinline__ GlobalReader<C> reader(Arrays from, U64 begin, int items) const {
    return {from, begin, Stretch(tile_size(begin, items), items), job_.order.last_key()};
  }

  // Where the first item with digit threadIdx.x goes, given how many have it.
  __device__ __forceinline__ U64 first_of_digit(U64 total) const {
    U64 below;
    typename C::RangeScan(shared_.range_scan).ExclusiveSum(total, below);
    return job_.begin + below;
  }

  // Stages a tile from `origin` on, reading kAhead batches ahead. Returns where the run of digit threadIdx.x starts.
  // A barrier must follow.
  template <int kAhead, class Reader>
  __device__ __forceinline__ U32 count_and_stage(Reader reader, int size, int items, Digit digit, int origin) {
    const Ranker<C> ranker(shared_, digit);
    const Reader from_start = reader;
    Batch<C, kAhead * C::kHeldBatch> ahead;
    reader.read(ahead);
    ranker.template count_tile<C::kHeldBatch>(from_start, items);
    __syncthreads();
    const U32 start = lay_out<C>(shared_, team_, origin, digit.mask, items * C::kThreads - size);
    __syncthreads();
#pragma unroll 1
    for (int done = 0; done < items; done += kAhead * C::kHeldBatch) {
      const auto batch = ahead;
      reader.read(ahead);
#pragma unroll
      for (int first = 0; first < kAhead * C::kHeldBatch; first += C::kHeldBatch) {
        if (done + first < items) ranker.template stage<C::kHeldBatch>(batch, first);
      }
    }
    return start;
  }

  __device__ __forceinline__ void sort_locally() {
    const int size = job_.end - job_.begin;
    const int items = held_items(size);
    count_and_stage<1>(reader(job_.in, job_.begin, items), size, items, job_.order.digit(0), 0);
    int half = 0;
#pragma unroll 1
    for (int place = 1; place < job_.order.digits(); ++place) {
      __syncthreads();
      const StagedReader<C> staged(shared_, half, items);
      half ^= C::kHalf;
      count_and_stage<1>(staged, size, items, job_.order.digit(place), half);
    }
    if (threadIdx.x == 0) set_destination<C>(shared_, job_.out, job_.begin, half);
    __syncthreads();
    drain<C, C::kHeldBatch>(shared_, half, half + size, Digit{});
  }

  // Each block holds one tile, so the exchange gives the histogram too.
  __device__ __forceinline__ void held_pass(const Arrays& from, const Arrays& to, Digit digit, int items) {
    const U64 begin = job_.begin + team_.rank() * items * C::kThreads;
    const int size = tile_size(begin, items);
    const U32 start = count_and_stage<C::kHeldBatchesAhead>(reader(from, begin, items), size, items, digit, 0);
    const bool has_digit = threadIdx.x < kDigits;
    const DigitCounts counts = has_digit ? team_.collect() : DigitCounts{};
    U32 below;
    typename C::TileScan(shared_.tile_scan).ExclusiveSum(counts.total, below);
    if (has_digit) set_destination<C>(shared_, to, job_.begin + below + counts.before, start);
    __syncthreads();
    drain<C, C::kHeldBatch>(shared_, 0, size, digit);
  }

  // The team takes one tile per block in each round. While a block stages a tile it counts the one after and
  // drains the one before, so that memory is always busy and the exchange has most of a round to complete.
  __device__ __forceinline__ void streamed_pass(const Arrays& from, const Arrays& to, int place, int items) {
    constexpr int kBatch = C::kStreamedBatch;
    constexpr int kPart = sizeof(typename C::Item) > 4 && kBatch == 6 ? 3 : kBatch;  // what the registers hold
    const Digit digit = job_.order.digit(place);
    const Ranker<C> ranker(shared_, digit);
    const bool has_digit = threadIdx.x < kDigits;
    const U32 round_items = team_.size() * items * C::kThreads;
    const U32 offset = team_.rank() * items * C::kThreads;
    U64 next_of_digit = first_of_digit(has_digit ? __ldcg(team_.histogram(place) + threadIdx.x) : 0);
    ranker.template count_tile<kBatch, true>(reader(from, job_.begin + offset, items), items,
                                             shared_.streamed.counted + thread_index());

    // The staged tile: where it lies, where this thread's digit starts in it, and that digit's counts in its round.
    int half = 0;
    U32 staged_end = 0;
    U32 staged_start = 0;
    DigitCounts counts = {};
    // The warps with a digit collect late in the round, but by turns, so that the others keep memory busy.
    const int turn = has_digit ? items / kBatch * (8 + int(warp_index())) / 16 * kBatch : -1;
#pragma unroll 1
    for (U64 round = job_.begin;; round += round_items) {
      GlobalReader<C> to_stage = reader(from, round + offset, items);
      GlobalReader<C> to_count = reader(from, round + round_items + offset, items);
      Batch<C, kBatch> stage_next;
      Batch<C, kBatch> count_next;
      if constexpr (!C::kSharesSm) to_stage.read_values(stage_next);
      to_count.read_keys(count_next);
      if (threadIdx.x == C::kThreads - 1) prefetch_round(from, round + offset, round_items, items);

      __syncthreads();
      if (has_digit) set_destination<C>(shared_, to, next_of_digit + counts.before, staged_start);
      next_of_digit += counts.total;
      if (round >= job_.end) break;
      U32 position = half + Drain<C, kPart>::first_position();
      auto* counted = shared_.streamed.counted + thread_index();
      half ^= C::kStreamedTile;
      const int size = tile_size(round + offset, items);
      staged_start = lay_out<C>(shared_, team_, half, digit.mask, items * C::kThreads - size);
      __syncthreads();

#pragma unroll 1
      for (int done = 0; done < items; done += kBatch, position += kBatch * C::kThreads) {
        if constexpr (C::kSharesSm) to_stage.read_values(stage_next);
        auto batch = stage_next;
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          batch.keys[i] = counted[i * C::kThreads];
          counted[i * C::kThreads] = count_next.keys[i];
        }
        counted += kBatch * C::kThreads;
        ranker.template count<kBatch>(count_next.keys);
        if constexpr (!C::kSharesSm) to_stage.read_values(stage_next);
        to_count.read_keys(count_next);
#pragma unroll
        for (int first = 0; first < kBatch; first += kPart) {
          if constexpr (C::kSharesSm) ranker.template stage<kPart>(batch, first);
          const Drain<C, kPart> leaving(shared_, position + first * C::kThreads, digit);
          if constexpr (!C::kSharesSm) ranker.template stage<kPart>(batch, first);
          leaving.store(half ^ C::kStreamedTile, staged_end);
        }
        if (!C::kSharesSm && done == turn) counts = team_.collect();
      }
      if (C::kSharesSm && has_digit) counts = team_.collect();
      staged_end = half + size;
    }
    __syncthreads();
    drain<C, kPart>(shared_, half, staged_end, digit);
  }

  // Gives memory work to do while the block lays out its tile, and shortens the wait for every later load.
  __device__ __forceinline__ void prefetch_round(Arrays from, U64 begin, U32 round_items, int items) const {
    prefetch(from.keys + begin + round_items, tile_size(begin + round_items, items));
    if (C::kHasValues && from.values != nullptr) prefetch(from.values + begin, tile_size(begin, items));
  }

  __device__ __forceinline__ void copy(Arrays from, Arrays to) const {
    constexpr int kItems = C::kFewRegisters ? 4 : 12;
    constexpr int kTileItems = kItems * C::kThreads;
    if (from.keys == to.keys && (!C::kHasValues || from.values == to.values)) return;
#pragma unroll 1
    for (U64 begin = job_.begin + team_.rank() * kTileItems; begin < job_.end; begin += team_.size() * kTileItems) {
      const Stretch stretch(tile_size(begin, kItems), kItems);
      Batch<C, kItems> batch;
      GlobalReader<C>(from, begin, stretch, 0).read(batch);
#pragma unroll
      for (int i = 0; i < kItems; ++i) {
        if (i * kLanes >= stretch.left) continue;
        to.keys[begin + stretch.position + i * kLanes] = batch.keys[i];
        if constexpr (C::kHasValues) to.values[begin + stretch.position + i * kLanes] = batch.values[i];
      }
    }
  }

  typename C::Shared& shared_;
  const typename C::Job& job_;
  typename C::Team& team_;
};

}  // namespace everkernel::detail::sort
