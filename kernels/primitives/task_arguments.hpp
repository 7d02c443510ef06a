// The primitives' arguments, for the device and the CPU versions. There are two structs so that each is small enough
// to reach an SM with its instruction.
#pragma once

#include <everkernel/primitives/arguments.hpp>
#include <everkernel/view.hpp>

namespace everkernel::detail {

/// An item or a functor, whose type only the task knows.
struct alignas(16) AnyValue {
  std::uint64_t words[kMaxItemBytes / sizeof(std::uint64_t)];

  template <class T>
  EVERKERNEL_PORTABLE const T& as() const {
    return *reinterpret_cast<const T*>(words);
  }
};

/// For fill, copy, reduce, scan and histogram.
struct SumArguments {
  In<void> items;
  In<void> count;
  Out<void> output;
  Out<void> total;
  InOut<void> scratch;
  AnyValue value;  // To fill with, or the identity.
  AnyValue functor;
  std::uint64_t size;
  std::uint32_t item_bytes;
  bool wide_count;
  bool wide_output;
  bool inclusive;
};

/// For select, partition, unique, run lengths and top-k.
struct PickArguments {
  In<void> items;
  In<void> count;
  In<void> flags;
  Out<void> picked;
  Out<void> extra;  // The rejected items, or the runs' lengths.
  Out<void> positions;
  Out<void> found;
  InOut<void> scratch;
  AnyValue functor;
  std::uint64_t size;
  bool wide_count;
  bool wide_extra;
  bool wide_positions;
  bool wide_found;
  bool smallest;
};

template <class Arguments>
EVERKERNEL_PORTABLE std::uint64_t count_of(const Arguments& arguments) {
  const In<void>& count = arguments.count;
  if (count.empty()) return arguments.size;
  return sort::least<std::uint64_t>(
      arguments.size, arguments.wide_count ? *count.as<const std::uint64_t>() : *count.as<const std::uint32_t>());
}

EVERKERNEL_PORTABLE IntegerOutput integers_of(const Out<void>& view, bool wide) {
  IntegerOutput integers;
  integers.data = view.data();
  integers.size = view.bytes() >> (wide ? 3 : 2);
  integers.wide = wide;
  return integers;
}

}  // namespace everkernel::detail
