// The atomic operations of the protocol, on both sides. The device has them as PTX: libcu++'s header would add two
// seconds to every compile, and its read-modify-writes wait a round trip even when nobody wants the result.
#pragma once

#include <everkernel/portable.hpp>

#ifndef __CUDA_ARCH__
#include <atomic>
#endif

namespace everkernel::detail {

/// The threads that an operation is ordered with. On the host it is always all of them.
enum Reach : std::uint8_t { kSystem, kDevice, kBlock };

#ifdef __CUDA_ARCH__
#define EVERKERNEL_LOAD(kind)                                                        \
  if constexpr (sizeof(T) == 4) {                                                    \
    asm volatile("ld." kind ".b32 %0, [%1];" : "=r"(value) : "l"(&word) : "memory"); \
  } else {                                                                           \
    asm volatile("ld." kind ".b64 %0, [%1];" : "=l"(value) : "l"(&word) : "memory"); \
  }
#define EVERKERNEL_STORE(kind)                                                     \
  if constexpr (sizeof(T) == 4) {                                                  \
    asm volatile("st." kind ".b32 [%0], %1;" ::"l"(&word), "r"(value) : "memory"); \
  } else {                                                                         \
    asm volatile("st." kind ".b64 [%0], %1;" ::"l"(&word), "l"(value) : "memory"); \
  }
// The text of an `asm` must be a literal.
#define EVERKERNEL_IN_SCOPE(ACCESS, order)  \
  if constexpr (kScope == kSystem) {        \
    ACCESS(order ".sys")                    \
  } else if constexpr (kScope == kDevice) { \
    ACCESS(order ".gpu")                    \
  } else {                                  \
    ACCESS(order ".cta")                    \
  }

template <Reach kScope = kDevice, class T>
__device__ __forceinline__ T load_relaxed(const T& word) {
  T value;
  EVERKERNEL_IN_SCOPE(EVERKERNEL_LOAD, "relaxed")
  return value;
}

template <Reach kScope = kDevice, class T>
__device__ __forceinline__ T load_acquire(const T& word) {
  T value;
  EVERKERNEL_IN_SCOPE(EVERKERNEL_LOAD, "acquire")
  return value;
}

template <Reach kScope = kDevice, class T>
__device__ __forceinline__ void store_relaxed(T& word, T value) {
  EVERKERNEL_IN_SCOPE(EVERKERNEL_STORE, "relaxed")
}

template <Reach kScope = kDevice, class T>
__device__ __forceinline__ void store_release(T& word, T value) {
  EVERKERNEL_IN_SCOPE(EVERKERNEL_STORE, "release")
}

#undef EVERKERNEL_IN_SCOPE
#undef EVERKERNEL_STORE
#undef EVERKERNEL_LOAD
#else
template <class T>
std::atomic_ref<T> atomic(const T& word) {
  return std::atomic_ref<T>(const_cast<T&>(word));
}

template <Reach = kDevice, class T>
T load_relaxed(const T& word) {
  return atomic(word).load(std::memory_order_relaxed);
}

template <Reach = kDevice, class T>
T load_acquire(const T& word) {
  return atomic(word).load(std::memory_order_acquire);
}

template <Reach = kDevice, class T>
void store_relaxed(T& word, T value) {
  atomic(word).store(value, std::memory_order_relaxed);
}

template <Reach = kDevice, class T>
void store_release(T& word, T value) {
  atomic(word).store(value, std::memory_order_release);
}
#endif

EVERKERNEL_PORTABLE void add_relaxed(std::uint64_t& word, std::uint64_t value) {
#ifdef __CUDA_ARCH__
  asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(&word), "l"(value) : "memory");
#else
  atomic(word).fetch_add(value, std::memory_order_relaxed);
#endif
}

EVERKERNEL_PORTABLE void add_release(std::uint32_t& word, std::uint32_t value) {
#ifdef __CUDA_ARCH__
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(&word), "r"(value) : "memory");
#else
  atomic(word).fetch_add(value, std::memory_order_release);
#endif
}

/// Acquires and releases. Returns the value before.
template <class T>
EVERKERNEL_PORTABLE T fetch_add(T& word, T value) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 4) {
    asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %0;" : "+r"(value) : "l"(&word) : "memory");
  } else {
    asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], %0;" : "+l"(value) : "l"(&word) : "memory");
  }
  return value;
#else
  return atomic(word).fetch_add(value, std::memory_order_acq_rel);
#endif
}

/// Counts up to `last`, and then from zero again. It orders nothing. Returns the value before.
EVERKERNEL_PORTABLE std::uint32_t fetch_increment(std::uint32_t& word, std::uint32_t last) {
#ifdef __CUDA_ARCH__
  asm volatile("atom.relaxed.gpu.global.inc.u32 %0, [%1], %0;" : "+r"(last) : "l"(&word) : "memory");
  return last;
#else
  std::uint32_t before = load_relaxed(word);
  while (!atomic(word).compare_exchange_weak(before, before < last ? before + 1 : 0, std::memory_order_relaxed)) {
  }
  return before;
#endif
}

/// Acquires and releases. Returns the value before, which is `expected` if the exchange took place.
EVERKERNEL_PORTABLE std::uint64_t compare_exchange(std::uint64_t& word, std::uint64_t expected, std::uint64_t value) {
#ifdef __CUDA_ARCH__
  asm volatile("atom.acq_rel.gpu.global.cas.b64 %0, [%1], %0, %2;"
               : "+l"(expected)
               : "l"(&word), "l"(value)
               : "memory");
#else
  atomic(word).compare_exchange_strong(expected, value, std::memory_order_acq_rel);
#endif
  return expected;
}

/// Stores `value`, then reads `other`. Of two parties that do this crosswise, at least one sees the other's store.
EVERKERNEL_PORTABLE std::uint32_t store_then_load(std::uint32_t& word, std::uint32_t value,
                                                  const std::uint32_t& other) {
#ifdef __CUDA_ARCH__
  store_release<kSystem>(word, value);
  asm volatile("fence.sc.sys;" ::: "memory");
  return load_acquire<kSystem>(other);
#else
  // The same full fence, in the form that ThreadSanitizer follows.
  atomic(word).store(value, std::memory_order_seq_cst);
  return atomic(other).load(std::memory_order_seq_cst);
#endif
}

}  // namespace everkernel::detail
