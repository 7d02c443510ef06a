// Writes and reads the head of a queue slot.
#pragma once

#include <device/protocol/atomics.hpp>
#include <device/protocol/lanes.hpp>

namespace everkernel::detail {

EVERKERNEL_PORTABLE std::uint64_t head_word(std::uint32_t number, const Command& command, int index) {
  std::uint32_t piece = 0;
  copy_word(&piece, reinterpret_cast<const Byte*>(&command) + index * sizeof(piece));
  return std::uint64_t{number} << 32 | piece;
}

/// Publishes `command`, and with it the body and all else written before.
template <Reach kScope>
EVERKERNEL_PORTABLE void write_head(Head& head, std::uint32_t number, const Command& command) {
  for (int i = lane(); i < kHeadWords; i += kLanes) store_release<kScope>(head[i], head_word(number, command, i));
}

/// The relay's write_head for a command without a body. On the device a release would only wait for the relay's own
/// writes, and there are none: what the host wrote was in memory before the relay could see the head.
EVERKERNEL_PORTABLE void write_plain_head(Head& head, std::uint32_t number, const Command& command) {
#ifdef __CUDA_ARCH__
  store_relaxed(head[lane()], head_word(number, command, lane()));
#else
  write_head<kDevice>(head, number, command);
#endif
}

enum class Found : std::uint8_t { not_yet, whole, overwritten };

/// Fills `command` if the head holds all of command `number`, and else leaves it alone.
template <Reach kScope>
EVERKERNEL_PORTABLE Found read_head(const Head& head, std::uint32_t number, Command& command) {
  constexpr int kEach = kHeadWords / kLanes;
  std::uint32_t pieces[kEach];
  for (int i = 0; i < kEach; ++i) {
    const std::uint64_t word = load_acquire<kScope>(head[lane() + i * kLanes]);
    const auto tag = static_cast<std::uint32_t>(word >> 32);
    if (!all_lanes(tag == number)) return all_lanes(reached(number, tag)) ? Found::not_yet : Found::overwritten;
    pieces[i] = static_cast<std::uint32_t>(word);
  }
  for (int i = 0; i < kEach; ++i) {
    copy_word(reinterpret_cast<Byte*>(&command) + (lane() + i * kLanes) * sizeof(pieces[i]), &pieces[i]);
  }
  sync_lanes();
  return Found::whole;
}

/// Reads a command that the relay has republished. `mailbox` is null except on the relay's own SM.
EVERKERNEL_PORTABLE Found read_relayed(const Launch& launch, const Mailbox* mailbox, std::uint32_t number,
                                       Command& command) {
  const Found found = mailbox != nullptr ? read_head<kBlock>(mailbox->latest, number, command) : Found::overwritten;
  if (found != Found::overwritten) return found;
  return read_head<kDevice>(launch.device->slots[number % kQueueSlots].head, number, command);
}

}  // namespace everkernel::detail
