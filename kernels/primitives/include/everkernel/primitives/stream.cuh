// Loops that pass over an array once, in any order, with wide loads and many of them in flight.
#pragma once

#include <everkernel/primitives/intrinsics.cuh>

namespace everkernel::detail::primitives {

constexpr U32 kVectorBytes = 16;

/// The threads that share a loop.
struct Threads {
  U32 index;
  U32 count;
};

template <int kThreads>
__device__ __forceinline__ Threads threads_of(U32 block, U32 blocks) {
  return {block * kThreads + thread_index(), blocks * kThreads};
}

__device__ __forceinline__ bool is_aligned(const void* pointer, U32 bytes) {
  return reinterpret_cast<U64>(pointer) % bytes == 0;
}

template <class T>
constexpr U32 kPerVector = kVectorBytes % sizeof(T) == 0 ? kVectorBytes / sizeof(T) : 1;

/// The widest access that divides so many bytes.
template <U32 kBytes>
constexpr U32 kWidest = least(kBytes&(~kBytes + 1), kVectorBytes);

/// Neighbouring items that move together, as widely as their size allows.
template <class T, U32 kItems = kPerVector<T>, U32 kAlignment = kWidest<kItems * sizeof(T)>>
struct alignas(kAlignment) Group {
  static_assert(alignof(T) <= kVectorBytes, "an item is aligned to at most 16 bytes");
  T items[kItems];
};

/// Calls use(i, load(i)) for each i below `count`. A thread starts a batch of loads before it uses the first.
template <class Value, U32 kBatch, class Index, class Load, class Use>
__device__ __forceinline__ void in_batches(Index count, Threads threads, Load load, Use use) {
#pragma unroll 1
  for (Index first = threads.index; first < count; first += kBatch * threads.count) {
    const U32 left = least<Index>(count - first, kBatch * threads.count);
    Value values[kBatch] = {};
#pragma unroll
    for (U32 i = 0; i < kBatch; ++i) {
      if (i * threads.count < left) values[i] = load(first + i * threads.count);
    }
#pragma unroll
    for (U32 i = 0; i < kBatch; ++i) {
      if (i * threads.count < left) use(first + i * threads.count, values[i]);
    }
  }
}

/// Calls visit(item) once for each item. Which thread gets which, and in what order, does not depend on the address.
template <class T, class Visit>
__device__ __forceinline__ void for_each_item(const T* items, U64 count, Threads threads, Visit visit) {
  constexpr U32 kItems = kPerVector<T>;
  // Loads wait as words, since each narrow item would take a register of its own.
  using Word = typename sort::Unsigned<least<U64>(alignof(Group<T>), 4)>::Stored;
  using Words = Group<Word, sizeof(Group<T>) / sizeof(Word)>;
  const U64 groups = count / kItems;
  if (is_aligned(items, alignof(Words))) {
    const auto load = [&](U64 group) { return reinterpret_cast<const Words*>(items)[group]; };
    const auto use = [&](U64, const Words& words) {
      T group[kItems];
      memcpy(group, &words, sizeof(words));
#pragma unroll
      for (const T& item : group) visit(item);
    };
    in_batches<Words, ceil_div<U32>(32, sizeof(Words) / sizeof(Word))>(groups, threads, load, use);
  } else {
#pragma unroll 2
    for (U64 group = threads.index; group < groups; group += threads.count) {
#pragma unroll
      for (U32 i = 0; i < kItems; ++i) visit(items[group * kItems + i]);
    }
  }
  if (threads.index < count % kItems) visit(items[groups * kItems + threads.index]);
}

/// An array as whole aligned units, with fewer than one before and after them. It is counted in any smaller element.
struct Split {
  U32 head;
  U64 units;
  U64 tail;  ///< Where it begins.

  __device__ __forceinline__ Split(const void* array, U64 count, U32 element_bytes, U32 unit_bytes)
      : head(least<U64>(count, -reinterpret_cast<U64>(array) % unit_bytes / element_bytes)),
        units((count - head) / (unit_bytes / element_bytes)),
        tail(head + units * (unit_bytes / element_bytes)) {}
};

template <class T>
__device__ __forceinline__ void fill(T* items, U64 count, const T& value, Threads threads) {
  if constexpr (kVectorBytes % sizeof(T) == 0) {
    if (is_aligned(items, sizeof(T))) {
      const Split split(items, count, sizeof(T), kVectorBytes);
      Group<T> group;
#pragma unroll
      for (T& item : group.items) item = value;
      uint4 vector;
      memcpy(&vector, &group, sizeof(vector));
      auto* body = reinterpret_cast<uint4*>(items + split.head);
#pragma unroll 1
      for (U64 i = threads.index; i < split.units; i += threads.count) body[i] = vector;
      if (threads.index < split.head) items[threads.index] = value;
      if (split.tail + threads.index < count) items[split.tail + threads.index] = value;
      return;
    }
  }
#pragma unroll 1
  for (U64 i = threads.index; i < count; i += threads.count) items[i] = value;
}

template <class Unit>
__device__ __forceinline__ void copy_in_units(const char* from, char* to, U64 bytes, Threads threads) {
  const Split split(to, bytes, 1, sizeof(Unit));
  const auto load = [&](U64 i) { return reinterpret_cast<const Unit*>(from + split.head)[i]; };
  const auto store = [&](U64 i, const Unit& unit) { reinterpret_cast<Unit*>(to + split.head)[i] = unit; };
  in_batches<Unit, 8>(split.units, threads, load, store);
  if (threads.index < split.head) to[threads.index] = from[threads.index];
  if (split.tail + threads.index < bytes) to[split.tail + threads.index] = from[split.tail + threads.index];
}

__device__ __forceinline__ void copy(const void* from, void* to, U64 bytes, Threads threads) {
  const U64 distance = reinterpret_cast<U64>(to) - reinterpret_cast<U64>(from);
  const auto* source = static_cast<const char*>(from);
  auto* target = static_cast<char*>(to);
  if (distance % sizeof(uint4) == 0) return copy_in_units<uint4>(source, target, bytes, threads);
  if (distance % sizeof(U32) == 0) return copy_in_units<U32>(source, target, bytes, threads);
  copy_in_units<char>(source, target, bytes, threads);
}

}  // namespace everkernel::detail::primitives
