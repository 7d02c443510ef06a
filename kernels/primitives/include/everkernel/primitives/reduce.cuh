// Each thread sums its items, each block its threads, and the first block the blocks.
#pragma once

#include <cub/block/block_reduce.cuh>
#include <everkernel/exchange.cuh>
#include <everkernel/primitives/stream.cuh>

namespace everkernel::detail::primitives {

/// One block reads this much in about the time of a grid barrier.
constexpr U64 kMostReducedAlone = 64 * 1024;

template <int kThreads, int kSharedBytes, class T, class Sum, class Op, class Scratch>
__device__ __forceinline__ void reduce(void* memory, Scratch scratch, const T* items, U64 count, Sum* result,
                                       const Sum& identity, Op op) {
  using Reduce = cub::BlockReduce<Sum, kThreads>;
  using Exchange = GridExchange<kThreads, Sum>;
  struct Shared {
    typename Reduce::TempStorage reduce;
    typename Exchange::Shared exchange;
  };
  static_assert(sizeof(Shared) <= kSharedBytes, "a reduce needs more shared memory");
  auto& shared = *static_cast<Shared*>(memory);

  const bool alone = count * sizeof(T) <= kMostReducedAlone;
  if (alone && blockIdx.x > 0) return;
  Exchange exchange(shared.exchange, scratch);
  Sum mine = identity;
  for_each_item(items, count, threads_of<kThreads>(blockIdx.x, alone ? 1 : gridDim.x),
                [&](const T& item) { mine = op(mine, convert<Sum>(item)); });
  Sum sum = reduce_with(Reduce(shared.reduce), mine, op);
  if (!alone) {
    exchange.post(sum);
    if (blockIdx.x > 0) return;
    sum = exchange.collect_total(identity, op);
  }
  if (thread_index() == 0) *result = sum;
}

}  // namespace everkernel::detail::primitives
