// Fill and copy as block tasks. They are apart from the others, so that they compile without CUB.
#pragma once

#include <everkernel/primitives/stream.cuh>
#include <everkernel/tile.hpp>
#include <kernels/primitives/task_arguments.hpp>

namespace everkernel::detail {

/// An item that is only moved.
template <int kBytes, int kAlignment>
using AnyItem = primitives::Group<typename sort::Unsigned<sort::least(kAlignment, 8)>::Stored,
                                  kBytes / sort::least(kAlignment, 8), kAlignment>;

template <class T>
struct FillTask {
  using Arguments = SumArguments;

  static __device__ __forceinline__ void run(const Arguments& on, Tile tile) {
    const T value = on.value.as<T>();
    primitives::fill(on.output.as<T>(), count_of(on), value,
                     primitives::threads_of<kBlockThreads>(tile.index, tile.count));
  }
};

struct CopyTask {
  using Arguments = SumArguments;

  static __device__ __forceinline__ void run(const Arguments& on, Tile tile) {
    primitives::copy(on.items.data(), on.output.data(), count_of(on) * on.item_bytes,
                     primitives::threads_of<kBlockThreads>(tile.index, tile.count));
  }
};

}  // namespace everkernel::detail
