// A loop over a tile's items that keeps memory busy.
#pragma once

#include <everkernel/tile.hpp>

namespace everkernel {

class LoadingTile;
class StreamingTile;

namespace detail {

/// The threads that are given a tile of this type.
template <class AnyTile>
inline constexpr int kThreadsOfTile = kBlockThreads;
template <>
inline constexpr int kThreadsOfTile<StreamingTile> = kStreamingThreads;
template <>
inline constexpr int kThreadsOfTile<LoadingTile> = 0;

}  // namespace detail

/// Calls `write(i, read(i))` for each i in this tile's part of the indices below `items`. All threads of a task's
/// `run` call it, or a CPU version. A streaming task must pass its StreamingTile, and not a Tile that is made from it.
///
/// An SM runs few threads here, so each must have many loads under way, and the compiler does not move a load above a
/// store that might overlap it. So a thread calls `read` for kBatch items before it writes any. `read` may be called
/// twice for an item, must change nothing, and must not depend on what `write` does for another item.
template <int kBatch = 16, class AnyTile = Tile, class Read, class Write>
EVERKERNEL_PORTABLE void for_each_item(const AnyTile& tile, std::size_t items, Read read, Write write) {
  constexpr int kThreads = detail::kThreadsOfTile<AnyTile>;
  static_assert(kThreads > 0, "for_each_item is for run(), and not for load().");
  // A warp's accesses then begin on a cache line.
  constexpr std::size_t kGroup = 32;
  const Range groups = tile.share(items / kGroup + (items % kGroup != 0 ? 1 : 0));
  const std::size_t end = groups.end * kGroup < items ? groups.end * kGroup : items;
#ifdef EVERKERNEL_ALONE
  asm volatile("// everkernel: in batches");  // So the JIT leaves the loop as it is.
#endif
#ifdef __CUDA_ARCH__
  using Value = decltype(read(std::size_t{0}));
  std::size_t first = groups.begin * kGroup + threadIdx.x;
  for (; first + (kBatch - 1) * kThreads < end; first += kBatch * kThreads) {
    Value values[kBatch];
#pragma unroll
    for (int k = 0; k < kBatch; ++k) values[k] = read(first + k * kThreads);
#pragma unroll
    for (int k = 0; k < kBatch; ++k) write(first + k * kThreads, values[k]);
  }
  if (first >= end) return;
  // The last batch reads its first item again in place of those that it lacks, so that no load stands behind a branch.
  const auto left = static_cast<std::uint32_t>(end - first);
  Value values[kBatch];
#pragma unroll
  for (int k = 0; k < kBatch - 1; ++k) values[k] = read(first + (k * kThreads < left ? k * kThreads : 0));
#pragma unroll
  for (int k = 0; k < kBatch - 1; ++k) {
    if (k * kThreads < left) write(first + k * kThreads, values[k]);
  }
#else
  for (std::size_t i = groups.begin * kGroup; i < end; ++i) write(i, read(i));
#endif
}

}  // namespace everkernel
