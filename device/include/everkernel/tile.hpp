// What a task is told about the part that it runs, on the device and in its CPU version.
#pragma once

#include <everkernel/portable.hpp>
#include <everkernel/view.hpp>

namespace everkernel {

/// The threads that enter a block or grid task.
inline constexpr int kBlockThreads = 384;
/// The threads that enter a streaming task's `run`: threadIdx.x is below this.
inline constexpr int kStreamingThreads = 256;
/// The most that one stage of the load ring holds.
inline constexpr int kStageBytes = 16 * 1024;
/// The largest argument struct.
inline constexpr std::size_t kMaxArgumentBytes = 4096;

/// The indices from `begin` up to, and without, `end`.
struct Range {
  std::size_t begin;
  std::size_t end;
};

struct Tile;

namespace detail {

EVERKERNEL_PORTABLE Range even_share(std::size_t items, std::uint32_t index, std::uint32_t count) {
  // A 64-bit division costs the device a hundred instructions.
  const std::size_t each = items >> 32 == 0 ? static_cast<std::uint32_t>(items) / count : items / count;
  const std::size_t left = items - each * count;
  const std::size_t begin = each * index + (index < left ? index : left);
  return {begin, begin + each + (index < left ? 1 : 0)};
}

#ifdef EVERKERNEL_PASSES
class Passes;
__device__ __forceinline__ Range share_in_passes(const Tile& tile, std::size_t items);
#endif

#ifdef EVERKERNEL_ALONE
// Where the JIT compiles a type alone, it reads from the PTX how that uses its Tile. The Tile's numbers come marked,
// and `share` marks them again, which the compiler cancels. So a mark is left only if the type looks at them itself.
// The mark is zero, but the compiler cannot know that.
__device__ __forceinline__ std::uint32_t marked(std::uint32_t number) { return number ^ blockIdx.z; }

__device__ __forceinline__ std::uint32_t marked_for_share(std::uint32_t number) {
  number = marked(number);
  asm("// everkernel: takes a share" : "+r"(number));
  return number;
}
#endif

}  // namespace detail

/// One of the `count` parts of a task. Tiles run in any order, and several may run on one SM.
struct Tile {
  std::uint32_t index;
  std::uint32_t count;
  /// Counts from 0 the iterations of the innermost loop around the task, or else the runs of its command.
  std::uint32_t iteration = 0;
#ifdef EVERKERNEL_PASSES
  detail::Passes* passes = nullptr;
#endif

  /// This tile's even share of `items`.
  EVERKERNEL_PORTABLE Range share(std::size_t items) const {
#if defined(EVERKERNEL_PASSES)
    return detail::share_in_passes(*this, items);
#elif defined(EVERKERNEL_ALONE)
    return detail::even_share(items, detail::marked_for_share(index), detail::marked(count));
#else
    return detail::even_share(items, index, count);
#endif
  }
};

}  // namespace everkernel
