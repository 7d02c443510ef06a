// Shares segments among blocks, and sorts the shortest ones.
#pragma once

#include <everkernel/sort/arguments.hpp>
#include <everkernel/sort/passes.cuh>

namespace everkernel::detail::sort {

// One block's work: the segments [first, last), as number `rank` of `size` blocks.
struct Assignment {
  U64 first;
  U64 last;
  U32 rank;
  U32 size;
};

// Cuts the items into equal shares, one per block. A long segment goes to the blocks whose shares it covers whole,
// and any other to the block in whose share it begins. So a block has at most three shares of work, and either
// belongs to one team or works alone.
template <class C>
__device__ __forceinline__ Assignment assign(const Segments& segments, U32 blocks) {
  constexpr U64 kLeastShare = C::kHeldBatch * C::kThreads;
  // Up to here, staying in shared memory saves more than further blocks would.
  constexpr U64 kBestAlone = least<U32>(6144, RangeSort<C>::kLocalItems);
  const U32 block = blockIdx.x;
  if (!segments.offsets) {
    const U32 size = segments.items <= kBestAlone ? 1 : least<U64>(blocks, ceil_div(segments.items, kLeastShare));
    return {0, block < size ? 1U : 0U, block, size};
  }

  const U64 origin = segments.begin(0);
  const U64 total = segments.begin(segments.count) - origin;
  const U64 share = max(ceil_div<U64>(total, blocks), kLeastShare);
  if (block * share >= total) return {0, 0, 0, 1};
  const U64 first = segments.first_from(origin + block * share + 1) - 1;  // holds the share's first item
  const U64 begin = segments.begin(first) - origin;
  const U64 end = segments.begin(first + 1) - origin;
  const U32 team_begin = ceil_div(begin, share);
  const U32 team_end = end == total ? ceil_div(total, share) : end / share;
  if (block < team_end) {
    if (end - begin > kBestAlone) return {first, first + 1, block - team_begin, team_end - team_begin};
    return {first, block == team_begin ? first + 1 : first, 0, 1};
  }
  const U64 last = segments.first_from(origin + least(total, (block + 1) * share));
  // The last segment that begins here belongs to a team if it covers the next share.
  const bool last_has_team =
      (block + 1) * share < total && segments.begin(last) - origin >= least(total, (block + 2) * share);
  return {begin == block * share ? first : first + 1, last_has_team ? last - 1 : last, 0, 1};
}

// Segments up to this length are sorted by one warp.
template <class C>
constexpr U32 kWarpItems = least(256, C::kFitting* kLanes);

// Each item's place is the number of items that precede it.
template <class C>
__device__ __forceinline__ void sort_in_warp(typename C::Shared& shared, U64 begin, U32 count) {
  const typename C::Job& job = shared.job;
  const typename C::Order order = job.order;
  typename C::Item* codes = shared.staged + warp_index() * kWarpItems<C>;
  constexpr U32 kItems = ceil_div<U32>(kWarpItems<C>, kLanes);
  typename C::Word keys[kItems] = {};
  typename C::Value values[kItems] = {};
#pragma unroll
  for (U32 i = 0; i < kItems; ++i) {
    const U32 index = i * kLanes + lane_index();
    if (index >= count) continue;
    keys[i] = __ldcg(job.in.keys + begin + index);
    if constexpr (C::kHasValues) {
      values[i] = job.in.values != nullptr ? __ldcg(job.in.values + begin + index) : begin + index;
    }
  }
#pragma unroll
  for (U32 i = 0; i < kItems; ++i) codes[i * kLanes + lane_index()].key = order.code(keys[i]);
  __syncwarp();
#pragma unroll
  for (U32 i = 0; i < kItems; ++i) {
    const U32 index = i * kLanes + lane_index();
    if (index >= count) break;
    const typename C::Word code = order.code(keys[i]);
    U32 place = 0;
#pragma unroll 4
    for (U32 other = 0; other < count; ++other) {
      const typename C::Word rival = codes[other].key;
      place += rival < code || (rival == code && other < index) ? 1 : 0;
    }
    job.out.keys[begin + place] = keys[i];
    if constexpr (C::kHasValues) job.out.values[begin + place] = values[i];
  }
  __syncwarp();
}

template <class C>
__device__ __forceinline__ void sort_segments(typename C::Shared& shared, const Segments& segments,
                                              Slot<C::kKeyBytes>* slots, U32 blocks) {
  const Assignment work = assign<C>(segments, blocks);
  typename C::Job& job = shared.job;
  if (threadIdx.x == 0) {
    job.segments = segments;
    job.last_segment = work.last;
    job.member = {slots + (blockIdx.x - work.rank), work.rank, work.size};
  }
#pragma unroll 1
  for (U64 segment = work.first + warp_index(); segment < work.last; segment += C::kWarps) {
    const U64 begin = segments.begin(segment);
    const U64 count = segments.begin(segment + 1) - begin;
    if (count <= kWarpItems<C>) sort_in_warp<C>(shared, begin, count);
  }
  __syncthreads();

  typename C::Team team(job.member);
#pragma unroll 1
  for (U64 segment = work.first; segment < job.last_segment;) {
    const U64 probe = segment + lane_index();
    const U64 begin = probe < job.last_segment ? job.segments.begin(probe) : 0;
    const U64 end = probe < job.last_segment ? job.segments.begin(probe + 1) : 0;
    const U32 long_ones = __ballot_sync(kAllLanes, end - begin > kWarpItems<C>);
    segment += long_ones == 0 ? kLanes : __ffs(long_ones);
    if (long_ones == 0) continue;
    if (threadIdx.x + 1 == __ffs(long_ones)) {
      job.begin = begin;
      job.end = end;
    }
    __syncthreads();
    RangeSort<C>(shared, team).run();
    __syncthreads();
  }
}

}  // namespace everkernel::detail::sort
