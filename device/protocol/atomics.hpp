// Short names for the atomic operations of the protocol, on both sides.
#pragma once

#include <cuda/atomic>

#include <everkernel/portable.hpp>

namespace everkernel::detail {

inline constexpr cuda::thread_scope kSystem = cuda::thread_scope_system;
inline constexpr cuda::thread_scope kDevice = cuda::thread_scope_device;
inline constexpr cuda::thread_scope kBlock = cuda::thread_scope_block;

template <cuda::thread_scope kScope, class T>
EVERKERNEL_PORTABLE cuda::atomic_ref<T, kScope> atomic(const T& word) {
  return cuda::atomic_ref<T, kScope>(const_cast<T&>(word));
}

template <cuda::thread_scope kScope = kDevice, class T>
EVERKERNEL_PORTABLE T load_relaxed(const T& word) {
  return atomic<kScope>(word).load(cuda::memory_order_relaxed);
}

template <cuda::thread_scope kScope = kDevice, class T>
EVERKERNEL_PORTABLE T load_acquire(const T& word) {
  return atomic<kScope>(word).load(cuda::memory_order_acquire);
}

template <cuda::thread_scope kScope = kDevice, class T>
EVERKERNEL_PORTABLE void store_relaxed(T& word, T value) {
  atomic<kScope>(word).store(value, cuda::memory_order_relaxed);
}

template <cuda::thread_scope kScope = kDevice, class T>
EVERKERNEL_PORTABLE void store_release(T& word, T value) {
  atomic<kScope>(word).store(value, cuda::memory_order_release);
}

// On the device, libcu++'s read-modify-writes go through the generic address space: they wait a round trip even
// when nobody wants the result, and ptxas may give them a stack.

EVERKERNEL_PORTABLE void add_relaxed(std::uint64_t& word, std::uint64_t value) {
#ifdef __CUDA_ARCH__
  asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(&word), "l"(value) : "memory");
#else
  atomic<kDevice>(word).fetch_add(value, cuda::memory_order_relaxed);
#endif
}

EVERKERNEL_PORTABLE void add_release(std::uint32_t& word, std::uint32_t value) {
#ifdef __CUDA_ARCH__
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(&word), "r"(value) : "memory");
#else
  atomic<kDevice>(word).fetch_add(value, cuda::memory_order_release);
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
  return atomic<kDevice>(word).fetch_add(value, cuda::memory_order_acq_rel);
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
  atomic<kDevice>(word).compare_exchange_strong(expected, value, cuda::memory_order_acq_rel);
#endif
  return expected;
}

/// Stores `value`, then reads `other`. Of two parties that do this crosswise, at least one sees the other's store.
EVERKERNEL_PORTABLE std::uint32_t store_then_load(std::uint32_t& word, std::uint32_t value,
                                                  const std::uint32_t& other) {
#ifdef __CUDA_ARCH__
  store_release<kSystem>(word, value);
  cuda::atomic_thread_fence(cuda::memory_order_seq_cst, kSystem);
  return load_acquire<kSystem>(other);
#else
  // The same full fence, in the form that ThreadSanitizer follows.
  atomic<kSystem>(word).store(value, cuda::memory_order_seq_cst);
  return atomic<kSystem>(other).load(cuda::memory_order_seq_cst);
#endif
}

}  // namespace everkernel::detail
