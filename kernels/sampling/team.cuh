// The tiles that share a row, and how they talk. Each word that crosses between tiles shows by itself that it has
// arrived, so no exchange needs a fence or a second trip to memory.
#pragma once

#include <device/protocol/atomics.hpp>
#include <kernels/sampling/block.cuh>
#include <kernels/sampling/scratch.hpp>

namespace everkernel::detail::sampling {

/// All threads of all members make the same calls. A word that an aborted command never delivers counts as 0, and
/// threads branch only on totals that went through shared memory, so they still agree on their barriers.
class Team {
 public:
  /// `size` is a power of two, at most kParts.
  __device__ Team(StreamingTile& tile, Block block, RowScratch& scratch, std::uint32_t member, std::uint32_t size)
      : tile_(tile), block_(block), scratch_(scratch), member_(member), size_(size) {}

  /// The leader alone learns the row's result.
  __device__ bool leads() const { return member_ == 0; }

  /// The total over all threads of the team. If this is the `last` exchange, only the leader waits for it.
  __device__ Tally exchange(Tally mine, bool last = false) {
    const std::uint32_t parts = kParts >> (__ffs(size_) - 1);
    auto& board = scratch_.boards[exchanges_ % 2];
    const std::uint64_t tag = exchanges_++ % 128 + 1;
    mine = block_.reduce_by_class(mine, parts);
    if (tile_.thread < parts) {
      store_relaxed(board[member_ * parts + tile_.thread][0], tag << kKeyBits | mine.best);
      store_relaxed(board[member_ * parts + tile_.thread][1], tag << kKeyBits | mine.sum);
    }
    ended_ = last;
    if (last && !leads()) return {};

    Tally part;
    if (tile_.thread < kParts) {
      const bool arrived = tile_.wait_until([&] {
        part.best = load_relaxed(board[tile_.thread][0]) ^ tag << kKeyBits;
        part.sum = load_relaxed(board[tile_.thread][1]) ^ tag << kKeyBits;
        return (part.best | part.sum) >> kKeyBits == 0;
      });
      if (!arrived) part = {};
    }
    part_best_ = part.best;
    return block_.reduce<kParts>(part);
  }

  /// For thread t, the greatest key that part t gave to the last exchange.
  __device__ Key part_best() const { return part_best_; }

  /// Thread t gets the total of the members' counts for bin t.
  __device__ std::uint32_t add_histograms(std::uint32_t mine) {
    // A bin's upper half counts arrivals. Bins only grow during a row, so what they held before is subtracted.
    auto& bin = scratch_.histograms[histograms_++ % 2][tile_.thread];
    const std::uint32_t arrivals = (histograms_ + 1) / 2 * size_;
    add_relaxed(bin, std::uint64_t{1} << 32 | mine);
    std::uint64_t now = 0;
    const bool arrived = tile_.wait_until([&] { return (now = load_relaxed(bin)) >> 32 == arrivals; });
    const std::uint32_t total = static_cast<std::uint32_t>(now) - held_in_this_;
    held_in_this_ = held_in_other_;
    held_in_other_ = static_cast<std::uint32_t>(now);
    return arrived ? total : 0;
  }

  /// Adds a key to the open list, if it has room. Any thread may call this alone.
  __device__ void append(Key key) {
    const std::uint32_t at = atomicAdd(&scratch_.list_sizes[lists_], 1U);
    if (at < kListKeys) store_relaxed(scratch_.lists[lists_][at], key);
  }

  /// Closes the list, to which `count` keys were appended in all. The leader's thread t gets key t, or 0.
  __device__ Key take_list(std::uint64_t count) {
    auto& entry = scratch_.lists[lists_++][tile_.thread];
    Key key = 0;
    if (leads() && tile_.thread < count) tile_.wait_until([&] { return (key = load_relaxed(entry)) != 0; });
    return key;
  }

  /// Lets the leader see who has left while it is still at work, which saves `disband` a trip to memory.
  __device__ void look_for_leavers() { seen_gone_ = load_relaxed(scratch_.gone[tile_.thread % kParts]); }

  /// Ends the row. When it returns in the leader, the others have read all that they will, and the scratch is zero.
  __device__ void disband() {
    if (exchanges_ == 0) return;
    if (!leads()) {
      if (!ended_ && tile_.thread == 0) store_relaxed(scratch_.gone[member_], 1U);
      return;
    }
    if (!ended_) {
      if (tile_.thread > 0 && tile_.thread < size_ && seen_gone_ == 0) {
        tile_.wait_until([&] { return load_relaxed(scratch_.gone[tile_.thread]) != 0; });
      }
      tile_.sync();
    }
    // The leader has seen every write to the scratch arrive, so none can land after these.
    const std::uint32_t used = exchanges_ == 1 && ended_ ? sizeof(scratch_.boards[0]) : sizeof(scratch_);
#pragma unroll 1
    for (std::uint32_t i = tile_.thread; i < used / sizeof(uint4); i += Block::kThreads) {
      reinterpret_cast<uint4*>(&scratch_)[i] = uint4{};
    }
  }

 private:
  StreamingTile& tile_;
  Block block_;
  RowScratch& scratch_;
  std::uint32_t member_;
  std::uint32_t size_;
  std::uint32_t exchanges_ = 0;
  std::uint32_t histograms_ = 0;
  std::uint32_t lists_ = 0;
  std::uint32_t held_in_this_ = 0;
  std::uint32_t held_in_other_ = 0;
  Key part_best_ = 0;
  std::uint32_t seen_gone_ = 0;
  bool ended_ = false;
};

}  // namespace everkernel::detail::sampling
