// The sort as a grid task.
#pragma once

#include <everkernel/block.cuh>
#include <everkernel/sort/grid.cuh>
#include <everkernel/tile.hpp>
#include <kernels/sort/task_arguments.hpp>

namespace everkernel::detail {

template <int kKeyBytes, int kKind, int kValueBytes>
struct SortTask {
  using Config = sort::Config<kBlockThreads, kKeyBytes, static_cast<sort::KeyKind>(kKind), kValueBytes,
                              kGridSharedBytes, kBlocksPerSm>;
  using Arguments = SortTaskArguments;
  using Shared = typename Config::Storage;

  // The runtime orders what follows, so the sort's closing barrier is left out.
  static __device__ __forceinline__ void run(const Arguments& arguments, Tile tile, Shared& shared) {
    const bool valid = sort::sort_in_grid<Config>(
        shared, unpack<typename Config::Key, typename Config::Value>(arguments), min(tile.count, arguments.blocks));
    if (tile.index == 0 && threadIdx.x == 0 && !arguments.bad_offsets.empty()) arguments.bad_offsets[0] = valid ? 0 : 1;
  }
};

}  // namespace everkernel::detail
