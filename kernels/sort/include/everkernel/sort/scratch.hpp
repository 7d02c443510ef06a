// The layout of the sort's scratch memory: a table with one slot per block, then a copy of the keys and the values.
#pragma once

#include <everkernel/sort/key_order.hpp>

namespace everkernel::detail::sort {

// What one block tells the others. It is cleared at the start of every sort.
struct Mailbox {
  U32 counts[2][kDigits];
  U32 group_counts[2][kDigits];
  U32 arrivals;
  U32 bad_offsets;
  U32 unused[30];  // keeps every row on cache lines of its own
};

template <int kKeyBytes>
struct Slot {
  Mailbox mailbox;
  U64 histogram[kKeyBytes][kDigits];
};

struct ScratchLayout {
  static constexpr U64 kAlignment = 128;
  static constexpr U64 kLeastItemsPerSlot = 1024;

  U32 slots;
  U64 keys_at;  // in bytes from the first aligned address
  U64 values_at;
  U64 bytes;

  EVERKERNEL_SORT_INLINE constexpr ScratchLayout(U64 count, U32 blocks, U64 key_bytes, U64 value_bytes)
      : slots(U32(least<U64>(blocks, count / kLeastItemsPerSlot + 1))),
        keys_at(slots * (sizeof(Mailbox) + key_bytes * kDigits * sizeof(U64))),
        values_at(keys_at + align(count * key_bytes)),
        bytes(values_at + count * value_bytes + kAlignment) {}

  static EVERKERNEL_SORT_INLINE constexpr U64 align(U64 bytes) { return ceil_div(bytes, kAlignment) * kAlignment; }
};

}  // namespace everkernel::detail::sort
