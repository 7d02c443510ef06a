// The primitives' inline PTX. The asynchronous copies need sm_80.
#pragma once

#include <everkernel/primitives/functors.hpp>
#include <everkernel/sort/intrinsics.cuh>

namespace everkernel::detail::primitives {

using sort::thread_index;

__device__ __forceinline__ U64 load_relaxed(const U64* word) {
  U64 value;
  asm volatile("ld.relaxed.gpu.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

__device__ __forceinline__ void store_relaxed(U64* word, U64 value) {
  asm volatile("st.relaxed.gpu.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

// Starts to copy 4 or 16 bytes from global to shared memory.
template <int kBytes>
__device__ __forceinline__ void copy_async(void* to, const void* from) {
  const auto shared = static_cast<U32>(__cvta_generic_to_shared(to));
  const U64 global = __cvta_generic_to_global(from);
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared), "l"(global) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared), "l"(global) : "memory");
  }
}

// Closes a batch of this thread's copies. It may be empty.
__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

__device__ __forceinline__ void await_all_but_last_batch() { asm volatile("cp.async.wait_group 1;" ::: "memory"); }

}  // namespace everkernel::detail::primitives
