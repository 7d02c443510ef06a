// The inline PTX of the main loop and the ring.
#pragma once

#include <everkernel/tile.hpp>

namespace everkernel::detail {

/// sm_90 copies a stage with one instruction. Before it, the loader's lanes copy 16 bytes at a time.
#if __CUDA_ARCH__ >= 900 && !defined(EVERKERNEL_NO_BULK_COPY)
#define EVERKERNEL_BULK_COPY 1
#else
#define EVERKERNEL_BULK_COPY 0
#endif

__device__ __forceinline__ std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// A word in shared memory through which one of the block's warps tells others.
class SharedWord {
 public:
  __device__ std::uint32_t acquire() const {
    std::uint32_t value;
    asm volatile("ld.acquire.cta.shared.u32 %0, [%1];" : "=r"(value) : "r"(shared_address(this)) : "memory");
    return value;
  }

  __device__ void release(std::uint32_t value) {
    asm volatile("st.release.cta.shared.u32 [%0], %1;" ::"r"(shared_address(this)), "r"(value) : "memory");
  }

  /// Orders nothing, and so does not wait.
  __device__ void store(std::uint32_t value) {
    asm volatile("st.relaxed.cta.shared.u32 [%0], %1;" ::"r"(shared_address(this)), "r"(value) : "memory");
  }

 private:
  std::uint32_t value_;
};

__device__ __forceinline__ void sync_compute_warps() {
  asm volatile("bar.sync 1, %0;" ::"n"(kStreamingThreads) : "memory");
}

/// The same barrier, which also tells whether `value` is true in all of them.
__device__ __forceinline__ bool all_compute_warps(bool value) {
  std::uint32_t all;
  asm volatile("{.reg .pred p, q; setp.ne.u32 p, %1, 0; bar.red.and.pred q, 1, %2, p; selp.u32 %0, 1, 0, q;}"
               : "=r"(all)
               : "r"(std::uint32_t{value}), "n"(kStreamingThreads)
               : "memory");
  return all != 0;
}

/// Orders the writes to global memory that this thread has acquired before its later bulk copies.
__device__ __forceinline__ void fence_bulk_copies() {
#if EVERKERNEL_BULK_COPY
  asm volatile("fence.proxy.async.global;" ::: "memory");
#endif
}

/// Orders this thread's use of shared memory before bulk copies into it. It waits for the warp's pending global
/// accesses too, so tasks keep those out of their stage loops.
__device__ __forceinline__ void fence_bulk_copies_to_shared() {
#if EVERKERNEL_BULK_COPY
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

/// A barrier in shared memory that counts arrivals and copies. Its phases are told apart by their parity.
class Mbarrier {
 public:
  /// The arrivals of one `arrive_after_copies`.
  static constexpr int kCopyArrivals = EVERKERNEL_BULK_COPY ? 1 : 33;

  __device__ void initialise(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  __device__ void arrive() {
    asm volatile("{.reg .b64 state; mbarrier.arrive.shared.b64 state, [%0];}" ::"r"(shared_address(this)) : "memory");
  }

  /// May wait a moment.
  __device__ bool has_passed(std::uint32_t parity) {
    std::uint32_t passed;
#if __CUDA_ARCH__ >= 900
    asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
#else
    asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
#endif
                 : "=r"(passed)
                 : "r"(shared_address(this)), "r"(parity)
                 : "memory");
    return passed != 0;
  }

  /// A whole warp calls it.
  __device__ void copy(void* to, const void* from, std::uint32_t bytes, bool rereads) {
#if EVERKERNEL_BULK_COPY
    if (threadIdx.x % 32 != 0) return;
    expect(bytes);
    start_bulk_copy(shared_address(to), from, bytes, rereads);
#else
    for (std::uint32_t at = threadIdx.x % 32 * 16; at < bytes; at += 32 * 16) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to) + at),
                   "l"(static_cast<const char*>(from) + at)
                   : "memory");
    }
#endif
  }

  /// A whole warp calls it, and its first `count` lanes each name a piece.
  __device__ void gather(void* to, const void* from, std::uint32_t bytes, std::uint32_t count, bool rereads) {
#if EVERKERNEL_BULK_COPY
    const std::uint32_t piece = threadIdx.x % 32;
    if (piece == 0) expect(bytes * count);
    __syncwarp();
    if (piece < count) start_bulk_copy(shared_address(to) + piece * bytes, from, bytes, rereads);
    __syncwarp();
#else
#pragma unroll 1
    for (std::uint32_t piece = 0; piece < count; ++piece) {
      const std::uint64_t address = __shfl_sync(0xFFFFFFFF, reinterpret_cast<unsigned long long>(from), piece);
      copy(static_cast<char*>(to) + piece * bytes, reinterpret_cast<const void*>(address), bytes, rereads);
    }
#endif
  }

  /// A whole warp calls it. The phase ends when that warp's copies have landed.
  __device__ void arrive_after_copies() {
#if !EVERKERNEL_BULK_COPY
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
#endif
    if (threadIdx.x % 32 == 0) arrive();
  }

 private:
#if EVERKERNEL_BULK_COPY
  __device__ void expect(std::uint32_t bytes) {
    asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }

  __device__ void start_bulk_copy(std::uint32_t to, const void* from, std::uint32_t bytes, bool rereads) {
    std::uint64_t first, normal;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
            "r"(to),
        "l"(from), "r"(bytes), "r"(shared_address(this)), "l"(rereads ? normal : first)
        : "memory");
  }
#endif

  std::uint64_t state_;
};

}  // namespace everkernel::detail
