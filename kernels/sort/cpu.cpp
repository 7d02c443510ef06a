#include "kernels/sort/cpu.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>
#include <utility>

namespace everkernel::detail {
namespace {

using sort::KeyKind;
using sort::U64;

// The caller's elements are of any type, so they are moved as bytes.
template <int kKeyBytes, int kValueBytes>
struct Items {
  std::byte* keys;
  std::byte* values;

  [[nodiscard]] auto key(U64 index) const {
    typename sort::Unsigned<kKeyBytes>::Stored bits;
    std::memcpy(&bits, keys + index * kKeyBytes, kKeyBytes);
    return bits;
  }

  // Without `values`, a key's value is its position.
  void copy(U64 index, const Items& to, U64 to_index) const {
    std::memmove(to.keys + to_index * kKeyBytes, keys + index * kKeyBytes, kKeyBytes);
    if constexpr (kValueBytes > 0) {
      auto value = static_cast<typename sort::Unsigned<kValueBytes>::Stored>(index);
      if (values != nullptr) std::memcpy(&value, values + index * kValueBytes, kValueBytes);
      std::memcpy(to.values + to_index * kValueBytes, &value, kValueBytes);
    }
  }
};

template <class Items, class Order>
void sort_range(Items from, const Items& out, const Items& spare, const Order& order, U64 begin, U64 end) {
  for (int place = 0; place < order.digits(); ++place) {
    const auto digit = order.digit(place);
    const Items& to = place % 2 == 0 ? spare : out;
    std::array<U64, sort::kDigits> next{};
    for (U64 i = begin; i < end; ++i) ++next[digit(from.key(i))];
    std::exclusive_scan(next.begin(), next.end(), next.begin(), begin);
    for (U64 i = begin; i < end; ++i) from.copy(i, to, next[digit(from.key(i))]++);
    from = to;
  }
  if (order.digits() % 2 == 1 || order.digits() == 0) {
    for (U64 i = begin; i < end; ++i) from.copy(i, out, i);
  }
}

bool offsets_are_valid(const SortArguments<std::byte, std::byte>& arguments, U64 count) {
  const SortIntegers offsets = arguments.segment_offsets;
  for (U64 i = 0; offsets && i < arguments.segments; ++i) {
    if (offsets[i] > offsets[i + 1] || offsets[i + 1] > count) return false;
  }
  return true;
}

template <int kKeyBytes, KeyKind kKind, int kValueBytes>
void run(const SortTaskArguments& task, Tile /*tile*/) {
  using Data = Items<kKeyBytes, kValueBytes>;
  const auto arguments = unpack<std::byte, std::byte>(task);
  const U64 all = task.keys_in.bytes() / kKeyBytes;
  const bool valid = offsets_are_valid(arguments, all);
  if (!task.bad_offsets.empty()) task.bad_offsets[0] = valid ? 0 : 1;
  if (!valid) return;

  const Data in{const_cast<std::byte*>(arguments.keys_in), const_cast<std::byte*>(arguments.values_in)};
  const Data out{arguments.keys_out, arguments.values_out};
  const Data spare{task.scratch.as<std::byte>(), task.scratch.as<std::byte>() + all * kKeyBytes};
  const sort::KeyOrder<kKeyBytes, kKind> order(arguments.begin_bit, arguments.end_bit, arguments.descending);
  const U64 count = arguments.device_count ? std::min(arguments.device_count[0], all) : all;
  const SortIntegers offsets = arguments.segment_offsets;
  if (!offsets) return sort_range(in, out, spare, order, 0, count);
  for (U64 i = 0; i < arguments.segments; ++i) {
    sort_range(in, out, spare, order, std::min(offsets[i], count), std::min(offsets[i + 1], count));
  }
}

template <int kKeyBytes, KeyKind kKind>
SortOnCpu for_values(int value_bytes) {
  if (value_bytes == 0) return run<kKeyBytes, kKind, 0>;
  return value_bytes == 4 ? run<kKeyBytes, kKind, 4> : run<kKeyBytes, kKind, 8>;
}

template <int kKeyBytes>
SortOnCpu for_kind(KeyKind kind, int value_bytes) {
  if (kind == KeyKind::kFloat) return for_values<kKeyBytes, KeyKind::kFloat>(value_bytes);
  if (kind == KeyKind::kSigned) return for_values<kKeyBytes, KeyKind::kSigned>(value_bytes);
  return for_values<kKeyBytes, KeyKind::kUnsigned>(value_bytes);
}

}  // namespace

SortOnCpu sort_on_cpu(int key_bytes, KeyKind kind, int value_bytes) {
  switch (key_bytes) {
    case 1: return for_kind<1>(kind, value_bytes);
    case 2: return for_kind<2>(kind, value_bytes);
    case 4: return for_kind<4>(kind, value_bytes);
    default: return for_kind<8>(kind, value_bytes);
  }
}

}  // namespace everkernel::detail
