// Stable radix sort as a task, in the order of CUB's radix sort. See docs/sort.md.
#pragma once

#include <everkernel/numbers.hpp>
#include <everkernel/sort/arguments.hpp>
#include <everkernel/task.hpp>

#include <concepts>
#include <limits>
#include <optional>
#include <type_traits>

namespace everkernel {

/// Non-negative integers of 4 or 8 bytes, which the task reads when it runs; or nothing.
struct SortSpan {
  SortSpan() = default;

  template <std::integral Integer>
  SortSpan(const Span<Integer>& integers) : bytes(integers), element_bytes(sizeof(Integer)) {
    static_assert(sizeof(Integer) == 4 || sizeof(Integer) == 8, "Counts and offsets have 4 or 8 bytes.");
  }

  Span<const void> bytes{};
  std::size_t element_bytes = 0;
};

struct SortOptions {
  /// One integer. Only that many items are sorted, or all if there are fewer; the others are not touched.
  SortSpan count{};
  bool descending = false;
  /// Only these bits are compared, after the key is mapped to an unsigned number. By default all.
  int begin_bit = 0;
  std::optional<int> end_bit{};
  /// Ascending positions, none beyond the end of the keys. Each range between two neighbours is sorted on its own.
  SortSpan segment_offsets{};
  /// One word, which the task sets to 1 if it sorted nothing because of the segment offsets, and else to 0.
  Span<std::uint32_t> bad_offsets{};
};

namespace detail {

/// Bounds the table in the scratch memory.
inline constexpr unsigned kMaxSortBlocks = 256;

struct SortRequest {
  sort::KeyKind kind;
  int key_bytes;
  int value_bytes;
  Span<const void> keys_in;
  Span<void> keys_out;
  Span<const void> values_in;
  Span<void> values_out;
  std::optional<std::uint64_t> greatest_index{};  ///< For an argsort, which has no `values_in`.
};

Task sort_task(const SortRequest& request, Span<void> scratch, const SortOptions& options);

template <class Key, class Value>
SortRequest sort_request(Span<const Key> keys_in, Span<Key> keys_out, Span<const Value> values_in,
                         Span<Value> values_out) {
  constexpr int kValueBytes = sort::SizeOf<Value>::kBytes;
  static_assert(sizeof(Key) <= 8, "A key has at most 8 bytes.");
  static_assert(kValueBytes == 0 || kValueBytes == 4 || kValueBytes == 8, "A value has 4 or 8 bytes.");
  return {sort::KindOf<Key>::kKind, sizeof(Key), kValueBytes, keys_in, keys_out, values_in, values_out};
}

template <class T>
using SortInput = std::type_identity_t<Span<const T>>;

}  // namespace detail

/// The scratch memory of a task that sorts up to `count` items: one more copy of them, and a table of under 6 MiB.
/// For an argsort, `Value` is the index type.
template <class Key, class Value = void>
constexpr std::size_t sort_scratch_bytes(std::size_t count) {
  return sort_scratch_bytes<Key, Value>(count, detail::kMaxSortBlocks);
}

// Each function below sorts from inputs to outputs of the same size, or in place. It throws InvalidArgument if sizes
// differ, buffers overlap, the scratch is too small or the options are impossible.

template <class Key>
Task sort_keys(detail::SortInput<Key> keys, Span<Key> sorted_keys, Span<void> scratch,
               const SortOptions& options = {}) {
  return detail::sort_task(detail::sort_request<Key, void>(keys, sorted_keys, {}, {}), scratch, options);
}

template <class Key>
Task sort_keys(Span<Key> keys, Span<void> scratch, const SortOptions& options = {}) {
  return sort_keys<Key>(keys, keys, scratch, options);
}

template <class Key, class Value>
Task sort_pairs(detail::SortInput<Key> keys, detail::SortInput<Value> values, Span<Key> sorted_keys,
                Span<Value> sorted_values, Span<void> scratch, const SortOptions& options = {}) {
  return detail::sort_task(detail::sort_request(keys, sorted_keys, values, sorted_values), scratch, options);
}

template <class Key, class Value>
Task sort_pairs(Span<Key> keys, Span<Value> values, Span<void> scratch, const SortOptions& options = {}) {
  return sort_pairs<Key, Value>(keys, values, keys, values, scratch, options);
}

/// Sorts the keys, and gives each its former position. `sorted_keys` may be `keys`.
template <class Key, std::integral Index>
Task argsort(detail::SortInput<Key> keys, Span<Key> sorted_keys, Span<Index> indices, Span<void> scratch,
             const SortOptions& options = {}) {
  detail::SortRequest request = detail::sort_request<Key, Index>(keys, sorted_keys, {}, indices);
  request.greatest_index = std::numeric_limits<Index>::max();
  return detail::sort_task(request, scratch, options);
}

}  // namespace everkernel
