// Where GridPrimitives writes, and how much scratch memory it takes. Plain C++17, for the host too.
#pragma once

#include <everkernel/primitives/functors.hpp>

namespace everkernel {

/// The largest item that a primitive or an exchange takes.
inline constexpr unsigned kMaxItemBytes = 32;

/// Room for `size` items in device memory; by default for none.
template <class T>
struct ItemOutput {
  T* data = nullptr;
  unsigned long long size = 0;
};

/// The same for integers of 4 or 8 bytes.
struct IntegerOutput {
  IntegerOutput() = default;

  template <class Integer>
  EVERKERNEL_INLINE IntegerOutput(Integer* integers, unsigned long long room = 1)
      : data(integers), size(room), wide(sizeof(Integer) == 8) {
    static_assert(sizeof(Integer) == 4 || sizeof(Integer) == 8, "counts and positions have 4 or 8 bytes");
    static_assert(Integer(1) / Integer(2) == Integer(0), "counts and positions are integers");
  }

  /// Does nothing beyond the end.
  EVERKERNEL_INLINE void set(unsigned long long index, unsigned long long value) const {
    if (index >= size) return;
    if (wide) {
      static_cast<unsigned long long*>(data)[index] = value;
    } else {
      static_cast<unsigned*>(data)[index] = static_cast<unsigned>(value);
    }
  }

  void* data = nullptr;
  unsigned long long size = 0;
  bool wide = false;
};

/// The outputs of a primitive that picks items. Each may be left out, and takes as many as it has room for.
template <class T>
struct Picked {
  ItemOutput<T> items = {};
  /// How many were picked, whether they had room or not.
  IntegerOutput found = {};
  /// Where in the input each was.
  IntegerOutput positions = {};
};

namespace detail::primitives {

enum class Pick {
  kItems,    ///< The items that pass the test.
  kFlagged,  ///< The sweep reads flags. The items whose flags pass are fetched from global memory.
  kHeads,    ///< The items that the test finds unlike the one before.
  kRuns,     ///< The same, with the distance from each to the next.
};

constexpr U64 kScratchAlignment = 128;
constexpr U32 kExchangeSlots = 4;

// Top-k finds its threshold digit by digit, and counts each digit in a table of its own.
constexpr U32 kDigitBits = 11;
constexpr U32 kDigitBins = 1U << kDigitBits;
constexpr U64 kDigitTableBytes = ceil_div<U64>(64, kDigitBits) * kDigitBins * sizeof(U64);

template <class T>
EVERKERNEL_INLINE T* aligned_scratch(void* scratch) {
  return reinterpret_cast<T*>(static_cast<char*>(scratch) + -reinterpret_cast<U64>(scratch) % kScratchAlignment);
}

}  // namespace detail::primitives

/// The scratch memory of a GridExchange in a grid of up to `blocks` blocks.
EVERKERNEL_INLINE constexpr unsigned long long exchange_scratch_bytes(unsigned blocks) {
  return detail::primitives::kScratchAlignment + 2ULL * kMaxItemBytes * detail::primitives::kExchangeSlots * blocks;
}

/// The scratch memory of GridPrimitives in such a grid, for any number of items.
EVERKERNEL_INLINE constexpr unsigned long long primitive_scratch_bytes(unsigned blocks) {
  return detail::primitives::kDigitTableBytes + exchange_scratch_bytes(blocks);
}

}  // namespace everkernel
