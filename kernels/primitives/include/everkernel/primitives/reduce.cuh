// Each thread sums its items, each block its threads, and the first block the blocks.
#pragma once

#include <everkernel/exchange.cuh>
#include <everkernel/primitives/stream.cuh>

namespace everkernel::detail::primitives {

/// One block reads this much in about the time of a grid barrier.
constexpr U64 kMostReducedAlone = 64 * 1024;

template <int kThreads, int kSharedBytes, class T, class Sum, class Op, class Scratch>
__device__ __forceinline__ void reduce(void* memory, Scratch scratch, const T* items, U64 count, Sum* result,
                                       const Sum& identity, Op op) {
  using Scan = cub::BlockScan<Sum, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  using Exchange = GridExchange<kThreads, Sum>;
  struct Shared {
    typename Scan::TempStorage scan;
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
  Sum sum = identity;
  Scan(shared.scan).InclusiveScan(mine, mine, op, sum);
  if (!alone) {
    exchange.post(sum);
    if (blockIdx.x > 0) return;
    sum = exchange.collect(identity, op).total;
  }
  if (thread_index() == 0) *result = sum;
}

}  // namespace everkernel::detail::primitives
