// A stable radix sort that all threads of a cooperative grid run together. C++17, for NVRTC and nvcc.
// It needs the `sort` folder beside it, CUB, and nothing else of everkernel.
#pragma once

#include <everkernel/sort/grid.cuh>

namespace everkernel {

/// Sorts keys, or keys with values of 4 or 8 bytes, in the order of CUB's radix sort.
///
/// The grid and its blocks are one-dimensional, and a block has `kThreads` threads: 256 to 1024, in whole warps.
/// `Shared` takes at most `kSharedBytes`; more of it makes long inputs faster and takes more registers.
template <int kThreads, class Key, class Value = void, int kSharedBytes = 48 * 1024>
class GridSort {
  using Config = detail::sort::Config<kThreads, sizeof(Key), detail::sort::KindOf<Key>::kKind,
                                      detail::sort::SizeOf<Value>::kBytes, kSharedBytes>;

 public:
  using Arguments = SortArguments<Key, Value>;

  /// To be placed in shared memory by the caller, who may use that memory for other things between sorts.
  using Shared = typename Config::Storage;
  static_assert(sizeof(Shared) <= kSharedBytes);

  /// Every thread of a cooperatively launched grid calls this with the same arguments. It sees the keys and values
  /// that any thread wrote before the call, and every thread sees the result after it. No block may still be using the
  /// scratch when the first one calls.
  ///
  /// Returns false, with the outputs untouched, if the bit range does not lie within the key, or if the segment
  /// offsets descend or exceed the count.
  static __device__ __forceinline__ bool sort(Shared& shared, const Arguments& arguments) {
    const bool valid = detail::sort::sort_in_grid<Config>(shared, arguments, gridDim.x);
    cooperative_groups::this_grid().sync();
    return valid;
  }
};

}  // namespace everkernel
