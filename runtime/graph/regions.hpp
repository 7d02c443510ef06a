// The byte ranges that a task's arguments name.
#pragma once

#include <everkernel/hand_off.hpp>
#include <everkernel/task.hpp>

#include <algorithm>
#include <cstring>

namespace everkernel::detail {

struct Region {
  std::uintptr_t begin;
  std::uintptr_t end;
  Access access;
  bool polled;

  [[nodiscard]] bool empty() const { return begin == end; }
  [[nodiscard]] bool written() const { return access == Access::out || access == Access::in_out; }
  [[nodiscard]] bool overlaps(const Region& other) const {
    return std::max(begin, other.begin) < std::min(end, other.end);
  }
  /// Whether the waits planned for `other` serve this one too.
  [[nodiscard]] bool within(const Region& other) const {
    return empty() || (other.begin <= begin && end <= other.end && (polled || !other.polled));
  }
};

inline Region region_of(const ViewField& field, const void* arguments) {
  std::uint64_t words[2];
  std::memcpy(words, static_cast<const std::byte*>(arguments) + field.offset, sizeof(words));
  return {words[0], words[0] + words[1] % kPolledBit, field.access, (words[1] & kPolledBit) != 0};
}

}  // namespace everkernel::detail
