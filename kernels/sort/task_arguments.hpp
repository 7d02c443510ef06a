// The sort task's arguments, for the device and the CPU version.
#pragma once

#include <everkernel/sort/arguments.hpp>
#include <everkernel/view.hpp>

namespace everkernel::detail {

struct SortTaskArguments {
  In<void> keys_in;
  Out<void> keys_out;
  In<void> values_in;  // Empty for an argsort.
  Out<void> values_out;
  InOut<void> scratch;
  In<void> count;
  In<void> segment_offsets;
  Out<std::uint32_t> bad_offsets;
  std::uint32_t blocks;  // The most that may sort.
  int begin_bit;
  int end_bit;
  bool descending;
  bool wide_count;
  bool wide_offsets;
};

EVERKERNEL_PORTABLE SortIntegers sort_integers(const In<void>& view, bool wide) {
  if (view.empty()) return {};
  return wide ? SortIntegers(view.as<const std::uint64_t>()) : SortIntegers(view.as<const std::uint32_t>());
}

template <class Key, class Value>
EVERKERNEL_PORTABLE SortArguments<Key, Value> unpack(const SortTaskArguments& from) {
  return {.keys_in = from.keys_in.as<const Key>(),
          .keys_out = from.keys_out.as<Key>(),
          .values_in = from.values_in.empty() ? nullptr : from.values_in.as<const Value>(),
          .values_out = from.values_out.as<Value>(),
          .count = from.keys_in.bytes() / sizeof(Key),
          .scratch = from.scratch.data(),
          .descending = from.descending,
          .begin_bit = from.begin_bit,
          .end_bit = from.end_bit,
          .device_count = sort_integers(from.count, from.wide_count),
          .segment_offsets = sort_integers(from.segment_offsets, from.wide_offsets),
          .segments = (from.segment_offsets.bytes() >> (from.wide_offsets ? 3 : 2)) - 1};
}

}  // namespace everkernel::detail
