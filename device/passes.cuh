// Runs a plain loop over `tile.share(n)` as if its task had many more tiles, each of which L2 is first asked for.
//
// Such a loop has one load of each view under way for each thread, and a block's threads are too few to hide the
// memory's latency with that. They do hide L2's. The JIT chooses the types, and defines EVERKERNEL_PASSES as the
// offsets of the views that one reads.
#pragma once

#include <everkernel/fingerprint.hpp>
#include <everkernel/tile.hpp>

#include <device/protocol/layout.hpp>

namespace everkernel::detail {

/// The JIT takes the type without passes if this is left in its PTX.
__device__ __forceinline__ void refuse_passes() { asm volatile("// everkernel: not in passes"); }

/// One thread's way through the smaller tiles that stand for its block's.
class Passes {
 public:
  /// Calls `run` with each.
  template <class Arguments, class Run>
  static __device__ __forceinline__ void take(const Arguments& arguments, Tile tile, Run run) {
    Passes passes;
    tile.passes = &passes;
    // The barrier keeps a quick warp from asking for more than L2 holds.
    do {
      passes.shares_ = 0;
      passes.find_views<EVERKERNEL_PASSES>(arguments);
      if (passes.number_ < passes.count_) run(tile);
    } while (__syncthreads_or(++passes.number_ < passes.count_));
  }

  __device__ __forceinline__ Range share(const Tile& tile, std::size_t items) {
    // A second share would have to be cut as the first was. The compiler drops this mark if it sees that there is none.
    if (shares_++ > 0) refuse_passes();
    if (items < std::size_t{kLeastItems} * tile.count) return even_share(items, tile.index, tile.count);

    std::uint32_t item_bytes = 0;
    for (const Read& view : views_) item_bytes += view.has(items) ? view.item_bytes : 0;
    const bool prefetches =
        kPrefetches && items * item_bytes > kCachedBytes && item_bytes * kBlockThreads <= kPassBytes;
    const std::size_t groups = (items + kGroup - 1) / kGroup;
    if (prefetches && number_ == 0) {
      const std::uint32_t in_pass = kPassBytes / kBlockThreads / item_bytes * (kBlockThreads / kGroup) * tile.count;
      count_ = (groups + in_pass - 1) / in_pass;
    }
    const Range mine = even_share(groups, number_ * tile.count + tile.index, count_ * tile.count);
    const Range range{mine.begin * kGroup, min(mine.end * kGroup, items)};
    for (const Read& view : views_) {
      const std::size_t at = range.begin * view.item_bytes + threadIdx.x * kCacheLine;
      if (prefetches && view.has(items) && at < range.end * view.item_bytes) {
        asm volatile("prefetch.global.L2 [%0];" ::"l"(view.data + at));
      }
    }
    return range;
  }

 private:
  /// A warp's accesses then begin on a cache line.
  static constexpr std::uint32_t kGroup = 32;
  /// From so many for each tile on, whole groups leave the shares nearly even.
  static constexpr std::uint32_t kLeastItems = 32 * kGroup;
  /// Less may be in L2 already.
  static constexpr std::size_t kCachedBytes = 48 << 20;
  static constexpr std::uint32_t kPassBytes = 32 * 1024;
  static_assert(kPassBytes <= kBlockThreads * kCacheLine);
  /// The other GPUs have less bandwidth for each thread, and may have too small an L2.
  static constexpr bool kPrefetches = __CUDA_ARCH__ == 800 || __CUDA_ARCH__ / 100 == 9 || __CUDA_ARCH__ / 100 == 10;

  /// Any View, without its type.
  struct Words {
    const Byte* data;
    std::uint64_t marked_bytes;

    static __device__ __forceinline__ Words at(const void* arguments, std::size_t offset) {
      return *reinterpret_cast<const Words*>(static_cast<const Byte*>(arguments) + offset);
    }
    __device__ __forceinline__ std::size_t bytes() const { return marked_bytes % (std::uint64_t{1} << kViewSizeBits); }
  };

  struct Read : Words {
    std::uint32_t item_bytes;

    /// Then the loop most likely reads its share of it.
    __device__ __forceinline__ bool has(std::size_t items) const { return bytes() == items * item_bytes; }
  };

  template <std::size_t... kOffsets, class Arguments>
  __device__ __forceinline__ void find_views(const Arguments& arguments) {
    // Numbers and vectors are as large as their alignment.
    constexpr Arguments kAlignments = with_alignments<Arguments>();
    int index = 0;
    ((views_[index++] = {Words::at(&arguments, kOffsets), std::uint32_t(Words::at(&kAlignments, kOffsets).bytes())}),
     ...);
  }

  template <std::size_t... kOffsets>
  static constexpr int kCountOf = sizeof...(kOffsets);

  Read views_[kCountOf<EVERKERNEL_PASSES>];
  std::uint32_t number_ = 0;
  std::uint32_t count_ = 1;
  int shares_ = 0;
};

__device__ __forceinline__ Range share_in_passes(const Tile& tile, std::size_t items) {
  if (tile.passes != nullptr) return tile.passes->share(tile, items);
  refuse_passes();
  return {};
}

}  // namespace everkernel::detail
