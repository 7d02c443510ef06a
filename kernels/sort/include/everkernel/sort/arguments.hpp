// What GridSort is asked to do, and how much scratch memory that takes. Plain C++17, for the host too.
#pragma once

#include <everkernel/sort/scratch.hpp>

namespace everkernel {

/// Points to non-negative integers of 4 or 8 bytes in device memory, or to nothing.
class SortIntegers {
 public:
  SortIntegers() = default;

  template <class Integer>
  EVERKERNEL_SORT_INLINE SortIntegers(const Integer* data)  // NOLINT(google-explicit-constructor)
      : data_(data), wide_(sizeof(Integer) == 8) {
    static_assert(sizeof(Integer) == 4 || sizeof(Integer) == 8, "counts and offsets have 4 or 8 bytes");
    static_assert(Integer(1) / Integer(2) == Integer(0), "counts and offsets are integers");
  }

  EVERKERNEL_SORT_INLINE explicit operator bool() const { return data_ != nullptr; }

  EVERKERNEL_SORT_INLINE unsigned long long operator[](unsigned long long index) const {
    return wide_ ? static_cast<const unsigned long long*>(data_)[index] : static_cast<const unsigned*>(data_)[index];
  }

 private:
  const void* data_ = nullptr;
  bool wide_ = false;
};

/// An output is either its input, which sorts in place, or does not overlap it. `Value` is void for keys alone.
template <class Key, class Value = void>
struct SortArguments {
  const Key* keys_in = nullptr;
  Key* keys_out = nullptr;
  /// Null for an argsort: each key's value is then its position in `keys_in`.
  const Value* values_in = nullptr;
  Value* values_out = nullptr;
  unsigned long long count = 0;
  /// At least sort_scratch_bytes(count, blocks) bytes, with any contents and any alignment.
  void* scratch = nullptr;

  bool descending = false;
  /// Only these bits are compared, after the key is mapped to an unsigned number as CUB maps it.
  int begin_bit = 0;
  int end_bit = 8 * sizeof(Key);

  /// If given, only the first min(count, device_count[0]) items are sorted.
  SortIntegers device_count = {};
  /// If given, `segments + 1` ascending positions, of which none exceeds `count`. Each range between two
  /// neighbours is sorted on its own.
  SortIntegers segment_offsets = {};
  unsigned long long segments = 0;
};

/// The scratch memory for sorting up to `count` items in a grid of up to `blocks` blocks.
template <class Key, class Value = void>
EVERKERNEL_SORT_INLINE constexpr unsigned long long sort_scratch_bytes(unsigned long long count, unsigned blocks) {
  return detail::sort::ScratchLayout(count, blocks, sizeof(Key), detail::sort::SizeOf<Value>::kBytes).bytes;
}

}  // namespace everkernel
