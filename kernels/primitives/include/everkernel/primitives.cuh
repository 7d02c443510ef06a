// Primitives that all threads of a cooperative grid run together. C++17, for NVRTC and nvcc, from sm_80 on.
// It needs the files beside it, the sort's headers, CUB, and nothing else of everkernel. See docs/primitives.md.
#pragma once

#include <everkernel/primitives/reduce.cuh>
#include <everkernel/primitives/scan.cuh>
#include <everkernel/primitives/select.cuh>
#include <everkernel/primitives/top_k.cuh>

namespace everkernel {

/// Every thread of a cooperatively launched grid makes the same calls with the same arguments. The grid and its blocks
/// are one-dimensional, and a block has `kThreads` threads, in whole warps. All arrays are in global memory, and an
/// output overlaps no other array, except that a scan may be in place.
///
/// Each call passes a grid barrier before it reads and after it writes. Without `kBarriers` it leaves both to the
/// caller, who needs one between any two calls too. Leave `Scratch` as it is.
template <int kThreads, int kSharedBytes = 48 * 1024, bool kBarriers = true, class Scratch = void*>
class GridPrimitives {
  using U64 = detail::primitives::U64;
  using Pick = detail::primitives::Pick;
  template <class T>
  using Like = detail::primitives::Like<T>;

 public:
  /// To be placed in shared memory by the caller, who may use that memory for other things between calls. More of it
  /// makes long inputs faster.
  struct alignas(16) Shared {
    unsigned char bytes[kSharedBytes / 16 * 16];
  };

  /// `scratch` has primitive_scratch_bytes(gridDim.x) bytes, with any contents and any alignment.
  __device__ __forceinline__ GridPrimitives(Shared& shared, void* scratch) : shared_(&shared), scratch_(scratch) {}

  template <class T>
  __device__ __forceinline__ void fill(T* items, U64 count, const Like<T>& value) const {
    barrier();
    detail::primitives::fill(items, count, value, all_threads());
    barrier();
  }

  template <class T>
  __device__ __forceinline__ void copy(const T* from, U64 count, T* to) const {
    barrier();
    detail::primitives::copy(from, to, count * sizeof(T), all_threads());
    barrier();
  }

  /// `op` is associative and commutative, and `identity` changes no sum. Items are first converted to `Sum`.
  template <class T, class Sum, class Op = Plus>
  __device__ __forceinline__ void reduce(const T* items, U64 count, Sum* result, const Like<Sum>& identity = {},
                                         Op op = {}) const {
    barrier();
    detail::primitives::reduce<kThreads, sizeof(Shared)>(shared_, scratch_, items, count, result, identity, op);
    barrier();
  }

  /// Each sum includes its own item, or ends before it. `op` need not be commutative. `total` may be null.
  template <class T, class Sum, class Op = Plus>
  __device__ __forceinline__ void scan(const T* items, U64 count, Sum* sums, bool inclusive, Like<Sum>* total = nullptr,
                                       const Like<Sum>& identity = {}, Op op = {}) const {
    sweep(items, count, detail::primitives::ScanPass<T, Sum, Op>{identity, op, inclusive, sums, total});
  }

  /// Picks the items that `keep` is true of, in their order. With `rejected` it is a stable partition.
  template <class T, class Keep>
  __device__ __forceinline__ void select(const T* items, U64 count, Keep keep, const Picked<Like<T>>& picked,
                                         const ItemOutput<Like<T>>& rejected = {}) const {
    sweep(items, count, detail::primitives::SelectPass<Pick::kItems, T, T, Keep>{keep, picked, rejected});
  }

  /// The same for the items whose flags are not zero.
  template <class T, class Flag>
  __device__ __forceinline__ void select_flagged(const T* items, U64 count, const Flag* flags,
                                                 const Picked<Like<T>>& picked,
                                                 const ItemOutput<Like<T>>& rejected = {}) const {
    sweep(flags, count, detail::primitives::SelectPass<Pick::kFlagged, Flag, T, NonZero>{{}, picked, rejected, items});
  }

  /// Picks the first item of each run of equal neighbours.
  template <class T, class Same = Equal>
  __device__ __forceinline__ void unique(const T* items, U64 count, const Picked<Like<T>>& picked,
                                         Same equal = {}) const {
    sweep(items, count, detail::primitives::SelectPass<Pick::kHeads, T, T, Same>{equal, picked});
  }

  /// The same, with each run's length.
  template <class T, class Same = Equal>
  __device__ __forceinline__ void run_lengths(const T* items, U64 count, const Picked<Like<T>>& picked,
                                              const IntegerOutput& lengths, Same equal = {}) const {
    using Pass = detail::primitives::SelectPass<Pick::kRuns, T, T, Same>;
    sweep(items, count, Pass{equal, picked, {}, nullptr, lengths, count});
  }

  /// Counts the items for which `bin_of` returns each index of `counts`. Any other integer counts nowhere.
  template <class T, class BinOf = OwnBin>
  __device__ __forceinline__ void histogram(const T* items, U64 count, const IntegerOutput& counts,
                                            BinOf bin_of = {}) const {
    barrier();
    detail::primitives::clear_counts<kThreads>(counts);
    detail::primitives::add_counts<kThreads, sizeof(Shared)>(shared_, items, count, counts, bin_of, true);
    barrier();
  }

  /// Picks the k keys that a stable sort would put first, but leaves them in their order.
  template <class Key>
  __device__ __forceinline__ void top_k(const Key* keys, U64 count, U64 k, const Picked<Like<Key>>& picked,
                                        bool smallest = false) const {
    barrier();
    detail::primitives::top_k<kThreads, sizeof(Shared)>(shared_, scratch_, keys, count, k, smallest, picked);
    barrier();
  }

 private:
  static __device__ __forceinline__ void barrier() {
    if constexpr (kBarriers) cooperative_groups::this_grid().sync();
  }

  static __device__ __forceinline__ detail::primitives::Threads all_threads() {
    return detail::primitives::threads_of<kThreads>(blockIdx.x, gridDim.x);
  }

  template <class T, class Pass>
  __device__ __forceinline__ void sweep(const T* items, U64 count, const Pass& pass) const {
    barrier();
    detail::primitives::sweep<kThreads, sizeof(Shared)>(shared_, scratch_, items, count, pass);
    barrier();
  }

  Shared* shared_;
  Scratch scratch_;
};

}  // namespace everkernel
