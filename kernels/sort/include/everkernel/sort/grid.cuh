// The whole sort, but for its closing barrier.
#pragma once

#include <cooperative_groups.h>

#include <everkernel/sort/segments.cuh>

namespace everkernel::detail::sort {

// Blocks that read disordered offsets would disagree about their teams, and wait for each other for ever.
template <class C>
__device__ __forceinline__ bool offsets_are_valid(SortIntegers offsets, U64 segments, U64 count, U32* verdict) {
#pragma unroll 1
  for (U64 i = U64(blockIdx.x) * C::kThreads + thread_index(); i < segments; i += U64(gridDim.x) * C::kThreads) {
    if (offsets[i] > offsets[i + 1] || offsets[i + 1] > count) store_relaxed(verdict, 1);
  }
  cooperative_groups::this_grid().sync();
  return load_relaxed(verdict) == 0;
}

// Only the first `blocks` blocks sort, which bounds the table; the others just pass the barriers.
template <class C, class Key, class Value>
__device__ __forceinline__ bool sort_in_grid(typename C::Storage& storage, const SortArguments<Key, Value>& arguments,
                                             U32 blocks) {
  if (arguments.begin_bit < 0 || arguments.begin_bit > arguments.end_bit || arguments.end_bit > 8 * C::kKeyBytes) {
    return false;
  }
  auto& shared = reinterpret_cast<typename C::Shared&>(storage);
  using Arrays = typename C::Arrays;
  const auto arrays = [](const void* keys, const void* values) {
    return Arrays{static_cast<typename C::Key*>(const_cast<void*>(keys)),
                  static_cast<typename C::Value*>(const_cast<void*>(values))};
  };
  const ScratchLayout layout(arguments.count, blocks, C::kKeyBytes, C::kValueBytes);
  auto* scratch = static_cast<char*>(arguments.scratch);
  scratch += -reinterpret_cast<U64>(scratch) % ScratchLayout::kAlignment;
  auto* slots = reinterpret_cast<Slot<C::kKeyBytes>*>(scratch);
  if (blockIdx.x < layout.slots) {
    auto* words = reinterpret_cast<uint4*>(&slots[blockIdx.x].mailbox);
#pragma unroll 1
    for (U32 i = thread_index(); i < sizeof(Mailbox) / sizeof(uint4); i += C::kThreads) words[i] = uint4{};
  }
  __syncthreads();  // the caller may still be using the shared memory
  if (threadIdx.x == 0) {
    shared.job.in = arrays(arguments.keys_in, arguments.values_in);
    shared.job.out = arrays(arguments.keys_out, arguments.values_out);
    shared.job.spare = arrays(scratch + layout.keys_at, scratch + layout.values_at);
    shared.job.order = {arguments.begin_bit, arguments.end_bit, arguments.descending};
  }
  cooperative_groups::this_grid().sync();

  if (arguments.segment_offsets && !offsets_are_valid<C>(arguments.segment_offsets, arguments.segments, arguments.count,
                                                         &slots->mailbox.bad_offsets)) {
    return false;
  }
  const U64 count = arguments.device_count ? least(arguments.device_count[0], arguments.count) : arguments.count;
  sort_segments<C>(shared, {arguments.segment_offsets, arguments.segments, count}, slots, layout.slots);
  return true;
}

}  // namespace everkernel::detail::sort
