// Counts every digit of a range in one read.
#pragma once

#include <everkernel/sort/config.cuh>

namespace everkernel::detail::sort {

// Calls visit(key) once for each of `count` keys, on some thread of the block.
template <class C, class Visit>
__device__ __forceinline__ void for_each_key(const typename C::Key* keys, U32 count, Visit visit) {
  using Key = typename C::Key;
  const U32 thread = thread_index();
  constexpr U32 kPerVector = sizeof(uint4) / sizeof(Key);
  constexpr U32 kInFlight = C::kFewRegisters ? 2 : 8;
  const U32 head = least<U32>(count, -reinterpret_cast<U64>(keys) % sizeof(uint4) / sizeof(Key));
  const U32 vectors = (count - head) / kPerVector;
  const U32 tail = head + vectors * kPerVector;
  const auto* body = reinterpret_cast<const uint4*>(keys + head);

  uint4 ahead[kInFlight] = {};
#pragma unroll
  for (U32 i = 0; i < kInFlight; ++i) {
    if (thread + i * C::kThreads < vectors) ahead[i] = __ldcg(body + thread + i * C::kThreads);
  }
#pragma unroll 1
  for (U32 first = thread; first < vectors; first += kInFlight * C::kThreads) {
    Key parts[kInFlight][kPerVector];
    memcpy(parts, ahead, sizeof(ahead));
#pragma unroll
    for (U32 i = 0; i < kInFlight; ++i) {
      const U32 next = first + (kInFlight + i) * C::kThreads;
      if (next < vectors) ahead[i] = __ldcg(body + next);
    }
#pragma unroll
    for (U32 i = 0; i < kInFlight; ++i) {
      if (first + i * C::kThreads >= vectors) break;
#pragma unroll
      for (const Key key : parts[i]) visit(key);
    }
  }
  if (thread < head) visit(__ldcg(keys + thread));
  if (tail + thread < count) visit(__ldcg(keys + tail + thread));
}

template <class C>
__device__ __forceinline__ void count_in_block(typename C::Shared& shared, const typename C::Key* keys, U32 count,
                                               const typename C::Order& order) {
  auto* words = reinterpret_cast<uint4*>(shared.histogram);
#pragma unroll 4
  for (U32 i = thread_index(); i < sizeof(shared.histogram) / sizeof(uint4); i += C::kThreads) words[i] = uint4{};
  __syncthreads();
  const U32 copy = thread_index() % C::kCopies;
  for_each_key<C>(keys, count, [&](typename C::Word key) {
    const auto code = order.code(key);
#pragma unroll
    for (int place = 0; place < C::kKeyBytes; ++place) {
      const U32 digit = __byte_perm(U32(code >> place / 4 * 32), 0, 0x4440 + place % 4);
      atomicAdd(&shared.histogram[place * kDigits + digit][copy], 1);
    }
  });
  __syncthreads();
}

// Fills the team's histogram. Returns a bit for each place in which the keys differ: the others need no pass.
template <class C>
__device__ __forceinline__ U32 take_histogram(typename C::Shared& shared, typename C::Team& team,
                                              const typename C::Key* keys, U64 count, const typename C::Order& order) {
  constexpr U32 kBins = C::kKeyBytes * kDigits;
  constexpr U64 kMostAtOnce = 1U << 31;  // a block's counters have 32 bits
  U64* bins = team.histogram(0);
  if (team.rank() == 0) {
#pragma unroll 1
    for (U32 bin = thread_index(); bin < kBins; bin += C::kThreads) bins[bin] = 0;
  }
  team.arrive();

  const U64 share = least(ceil_div<U64>(count, team.size() * kLanes) * kLanes, kMostAtOnce);
#pragma unroll 1
  for (U64 begin = team.rank() * share; begin < count; begin += team.size() * share) {
    count_in_block<C>(shared, keys + begin, least(share, count - begin), order);
    team.wait();
#pragma unroll 1
    for (U32 bin = thread_index(); bin < kBins; bin += C::kThreads) {
      U32 sum = 0;
#pragma unroll
      for (U32 copy = 0; copy < C::kCopies; ++copy) sum += shared.histogram[bin][(copy + bin) % C::kCopies];
      if (sum > 0) atomicAdd(bins + bin, U64(sum));
    }
    __syncthreads();
  }
  team.wait();  // a block without keys must not arrive twice at one barrier
  team.sync();

  U64 totals[C::kKeyBytes];
#pragma unroll
  for (int place = 0; place < C::kKeyBytes; ++place)
    totals[place] = __ldcg(team.histogram(place) + thread_index() % kDigits);
  U32 places = 0;
#pragma unroll
  for (int place = 0; place < C::kKeyBytes; ++place)
    places |= __syncthreads_or(totals[place] == count) ? 0 : 1 << place;
  return places;
}

}  // namespace everkernel::detail::sort
