// Writes and reads the head of a queue slot.
#pragma once

#include <device/protocol/atomics.hpp>
#include <device/protocol/lanes.hpp>

namespace everkernel::detail {

/// Publishes `command`, and with it the body and all else written before.
template <cuda::thread_scope kScope>
EVERKERNEL_PORTABLE void write_head(Slot& slot, std::uint32_t number, const Command& command) {
  for (int i = lane(); i < kHeadWords; i += kLanes) {
    std::uint32_t piece = 0;
    copy_word(&piece, reinterpret_cast<const Byte*>(&command) + i * sizeof(piece));
    store_release<kScope>(slot.head[i], std::uint64_t{number} << 32 | piece);
  }
}

/// Fills `command` if the slot holds all of command `number`, and else leaves it alone.
template <cuda::thread_scope kScope>
EVERKERNEL_PORTABLE bool read_head(const Slot& slot, std::uint32_t number, Command& command) {
  constexpr int kEach = kHeadWords / kLanes;
  std::uint32_t pieces[kEach];
  for (int i = 0; i < kEach; ++i) {
    const std::uint64_t word = load_acquire<kScope>(slot.head[lane() + i * kLanes]);
    if (!all_lanes(word >> 32 == number)) return false;
    pieces[i] = static_cast<std::uint32_t>(word);
  }
  for (int i = 0; i < kEach; ++i) {
    copy_word(reinterpret_cast<Byte*>(&command) + (lane() + i * kLanes) * sizeof(pieces[i]), &pieces[i]);
  }
  sync_lanes();
  return true;
}

}  // namespace everkernel::detail
