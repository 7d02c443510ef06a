// How the blocks of a cooperative grid combine one value from each. C++17, for NVRTC and nvcc.
#pragma once

#include <cooperative_groups.h>

#include <cub/block/block_scan.cuh>
#include <cub/warp/warp_reduce.cuh>
#include <everkernel/primitives/arguments.hpp>
#include <everkernel/primitives/intrinsics.cuh>

namespace everkernel {
namespace detail::primitives {

/// The scratch of a built-in task. Its exchanges use memory of the kernel's own instead, where the rounds count on from
/// task to task, so none needs a grid barrier. That takes a grid barrier between tasks, and always the same grid.
template <U32 kMostBlocks>
struct TaskScratch {
  void* memory;

  __device__ __forceinline__ TaskScratch(void* given) : memory(given) {}
  __device__ __forceinline__ operator void*() const { return memory; }
};

template <U32 kWords, U32 kMostBlocks>
struct alignas(kScratchAlignment) LastingExchange {
  U64 words[kExchangeSlots * kWords * kMostBlocks];
  U32 last_round[kMostBlocks];  ///< That each block has posted.
};

/// One for each size of value, so that every word is written again within four rounds, long before their numbers wrap.
template <U32 kWords, U32 kMostBlocks>
__device__ LastingExchange<kWords, kMostBlocks> lasting_exchange;

/// `reduce` is CUB's for a warp or a block. It adds words in one instruction, but only if it knows that it is to add.
template <class Reduce, class T, class Op>
__device__ __forceinline__ T reduce_with(Reduce reduce, const T& value, Op op) {
  return reduce.Reduce(value, op);
}

template <class Reduce>
__device__ __forceinline__ U32 reduce_with(Reduce reduce, const U32& value, Plus) {
  return reduce.Sum(value);
}

}  // namespace detail::primitives

/// In each round, every block posts a value, and collects the sum of the blocks before it and the sum of all. The
/// order of the additions depends on the number of blocks alone, so floating-point sums repeat bit for bit.
///
/// All `kThreads` threads of every block make the same calls. Only the first round passes a grid barrier. The others
/// order no memory but their own values.
template <int kThreads, class T>
class GridExchange {
  using U32 = detail::primitives::U32;
  using U64 = detail::primitives::U64;
  using Scan = cub::BlockScan<T, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  using Reduce = cub::WarpReduce<T>;
  static_assert(sizeof(T) <= kMaxItemBytes, "a value has at most 32 bytes");
  static_assert(kThreads % 32 == 0, "a block has whole warps");

 public:
  struct Shared {
    union {
      typename Scan::TempStorage scan;
      typename Reduce::TempStorage reduce;
    };
    cub::Uninitialized<T> before;
  };

  struct Sums {
    T before;
    T total;
  };

  /// `scratch` has exchange_scratch_bytes(gridDim.x) bytes, with any contents and any alignment. A grid barrier must
  /// lie between its last use and this one.
  __device__ __forceinline__ GridExchange(Shared& shared, void* scratch)
      : shared_(shared), words_(detail::primitives::aligned_scratch<U64>(scratch)) {}

  /// For built-in tasks. A block that is to `collect` needs a barrier between this and the first `post`.
  template <U32 kMostBlocks>
  __device__ __forceinline__ GridExchange(Shared& shared, detail::primitives::TaskScratch<kMostBlocks>)
      : shared_(shared), opened_(true) {
    auto& memory = detail::primitives::lasting_exchange<kWords, kMostBlocks>;
    words_ = memory.words;
    last_rounds_ = memory.last_round;
    const U32 last = last_rounds_[blockIdx.x];
    seen_.words[0] = U64{last} << 32;
    posted_ = collected_ = last + 1;
  }

  /// Posts the value of the block's first thread. A block may have posted two rounds that it has not collected.
  __device__ __forceinline__ void post(const T& value) {
    if (detail::primitives::thread_index() == 0) {
      U32 parts[kWords] = {};
      memcpy(parts, &value, sizeof(T));
      // The first round writes all slots, so that nothing that the scratch held can pass for a later one.
#pragma unroll 1
      for (U32 slot = 0; slot < (opened_ ? 1 : kSlots); ++slot) {
#pragma unroll
        for (U32 i = 0; i < kWords; ++i) {
          detail::primitives::store_relaxed(word(posted_ + slot, i, blockIdx.x), U64{posted_} << 32 | parts[i]);
        }
      }
      if (last_rounds_ != nullptr) last_rounds_[blockIdx.x] = posted_;
    }
    if (!opened_) cooperative_groups::this_grid().sync();
    opened_ = true;
    ++posted_;
  }

  /// Starts the loads of the next `collect`, whose round this block has posted, so that other work can hide them.
  __device__ __forceinline__ void prefetch() {
    const U32 block = detail::primitives::thread_index();
    if (block < gridDim.x) seen_ = read(block);
  }

  /// Waits for the oldest round that this block has not collected, and gives every thread its sums. `op` is
  /// associative, and gets its operands in the order of the blocks.
  template <class Op = Plus>
  __device__ __forceinline__ Sums collect(const T& identity = T{}, Op op = {}) {
    T total = identity;
#pragma unroll 1
    for (U32 first = 0; first < gridDim.x; first += kThreads) {
      const U32 block = first + detail::primitives::thread_index();
      const T value = await(block, identity);
      __syncthreads();  // for the last use of the shared memory
      T before = identity;
      T sum = identity;
      Scan(shared_.scan).ExclusiveScan(value, before, total, op, sum);
      if (block == blockIdx.x) shared_.before.Alias() = before;
      total = op(total, sum);
    }
    ++collected_;
    __syncthreads();
    return {shared_.before.Alias(), total};
  }

  /// The same, but quicker, if only the block's first thread needs only the total, and `op` is commutative too.
  template <class Op = Plus>
  __device__ __forceinline__ T collect_total(const T& identity = T{}, Op op = {}) {
    T total = identity;
    const U32 lane = detail::primitives::thread_index();
    if (lane < kLanes) {
#pragma unroll 1
      for (U32 first = 0; first < gridDim.x; first += kAtOnce * kLanes) {
        const auto block = [&](U32 i) { return first + i * kLanes + lane; };
        Words seen[kAtOnce];
        // The lanes leave together. Otherwise each shuffle below would take a far slower path.
        for (bool all = false; !all; all = __all_sync(detail::sort::kAllLanes, all)) {
#pragma unroll
          for (U32 i = 0; i < kAtOnce; ++i) {
            if (block(i) < gridDim.x) seen[i] = read(block(i));
          }
          all = true;
#pragma unroll
          for (U32 i = 0; i < kAtOnce; ++i) all &= block(i) >= gridDim.x || has_arrived(seen[i]);
        }
#pragma unroll
        for (U32 i = 0; i < kAtOnce; ++i) {
          if (block(i) < gridDim.x) total = op(total, value_in(seen[i], identity));
        }
      }
      total = detail::primitives::reduce_with(Reduce(shared_.reduce), total, op);
    }
    ++collected_;
    return total;
  }

  /// One whole round.
  template <class Op = Plus>
  __device__ __forceinline__ Sums scan(const T& value, const T& identity = T{}, Op op = {}) {
    post(value);
    return collect(identity, op);
  }

 private:
  // The scratch is words[slot][part of the value][block]. Round r takes slot r % 4, and each word is
  //
  //   | r, 32 bits | 4 bytes of the value |
  //
  // A word is stored and loaded whole and names its round, so relaxed order is enough: a reader depends on no other
  // memory. A release would wait for all the block's loads and stores.
  //
  // No word is overwritten before it is read. A block posts round r + 4 after it has collected r + 2. So all have
  // posted r + 2, which each did after its collect of r had ended, and so after its loads had returned.
  static constexpr U32 kSlots = detail::primitives::kExchangeSlots;
  static constexpr U32 kWords = (sizeof(T) + 3) / 4;
  static constexpr U32 kLanes = detail::sort::kLanes;
  // So many blocks a lane of `collect_total` reads in one trip. Five are enough for a block on each of 160 SMs.
  static constexpr U32 kAtOnce = detail::primitives::least<U32>(5, 20 / kWords);

  struct Words {
    U64 words[kWords];
  };

  __device__ __forceinline__ U64* word(U32 round, U32 part, U32 block) const {
    return words_ + ((round % kSlots * kWords + part) * gridDim.x + block);
  }

  __device__ __forceinline__ Words read(U32 block) const {
    Words seen;
#pragma unroll
    for (U32 i = 0; i < kWords; ++i) seen.words[i] = detail::primitives::load_relaxed(word(collected_, i, block));
    return seen;
  }

  __device__ __forceinline__ bool has_arrived(const Words& seen) const {
    bool all = true;
#pragma unroll
    for (U32 i = 0; i < kWords; ++i) all = all && seen.words[i] >> 32 == collected_;
    return all;
  }

  /// It overwrites `value`, since a T may have no default constructor.
  static __device__ __forceinline__ T value_in(const Words& seen, T value) {
    U32 parts[kWords];
#pragma unroll
    for (U32 i = 0; i < kWords; ++i) parts[i] = static_cast<U32>(seen.words[i]);
    memcpy(&value, parts, sizeof(T));
    return value;
  }

  /// What a block has posted, or `identity` if the grid has no such block.
  __device__ __forceinline__ T await(U32 block, const T& identity) {
    if (block >= gridDim.x) return identity;
    if (block >= kThreads) seen_ = read(block);
    while (!has_arrived(seen_)) seen_ = read(block);
    return value_in(seen_, identity);
  }

  Shared& shared_;
  U64* words_;
  U32* last_rounds_ = nullptr;
  Words seen_ = {{~U64{0}}};  // Of another round, until a `read` finds this one's.
  U32 posted_ = 0;
  U32 collected_ = 0;
  bool opened_ = false;
};

}  // namespace everkernel
