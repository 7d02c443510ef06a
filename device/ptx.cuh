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

/// Where a bulk copy goes. On sm_120 and sm_121, a copy to the cluster's shared memory is a call into the driver, which
/// enlarges every thread's stack. The block's own can be named from PTX 8.6 on, which an NVRTC for sm_90 may lack.
#if __CUDA_ARCH__ >= 1000
#define EVERKERNEL_OWN_SHARED "shared::cta"
#else
#define EVERKERNEL_OWN_SHARED "shared::cluster"
#endif

/// Only sm_90a has wgmma, and only there do we move registers between warpgroups.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && EVERKERNEL_BULK_COPY
#define EVERKERNEL_SM90A 1
#else
#define EVERKERNEL_SM90A 0
#endif

/// A warpgroup calls these together, with a barrier between any two calls. Taking waits until others have given.
template <int kCount>
__device__ __forceinline__ void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ __forceinline__ void give_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

__device__ __forceinline__ std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

template <class T>
__device__ __forceinline__ T& at_shared_address(std::uint32_t address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

/// A whole warp calls it before a function that is not inlined. Only after an aligned instruction does ptxas trust the
/// warp to be whole, and otherwise it spends two more instructions on each global access in that function. This one is
/// unused, so only the warp's barrier remains of it.
__device__ __forceinline__ void converge_warp() {
  asm volatile("{.reg .b32 unused; movmatrix.sync.aligned.m8n8.trans.b16 unused, %0;}" ::"r"(0U) : "memory");
}

/// threadIdx.x, read here and not once for the kernel's whole life.
__device__ __forceinline__ std::uint32_t thread_anew() {
  std::uint32_t thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

/// The same for gridDim.x.
__device__ __forceinline__ std::uint32_t sms_anew() {
  std::uint32_t sms;
  asm volatile("mov.u32 %0, %%nctaid.x;" : "=r"(sms));
  return sms;
}

/// A whole warp calls it, with the same value. That then lies in a uniform register, where the compiler also works out
/// what follows from it. Bulk copies and wgmma take their operands from there.
__device__ __forceinline__ std::uint32_t uniform(std::uint32_t value) { return __reduce_or_sync(0xFFFFFFFF, value); }

template <class T>
__device__ __forceinline__ T* uniform(T* pointer) {
  const auto bits = reinterpret_cast<std::uint64_t>(pointer);
  return reinterpret_cast<T*>(std::uint64_t{uniform(static_cast<std::uint32_t>(bits >> 32))} << 32 |
                              uniform(static_cast<std::uint32_t>(bits)));
}

/// Keeps the compiler from holding all that follows from `value` in registers for the length of an outer loop.
template <class Word>
__device__ __forceinline__ void make_opaque(Word& value) {
  asm volatile("" : "+r"(value));
}

/// The same for the number of a compute thread.
__device__ __forceinline__ void forget(std::uint32_t& thread) {
  make_opaque(thread);
  __builtin_assume(thread < kStreamingThreads);
}

/// Returns `value`, but not before the upper half of `word` is there. prmt ignores the upper half of its order, and
/// ptxas does not know.
__device__ __forceinline__ std::uint32_t after(std::uint32_t word, std::uint32_t value) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(value) : "r"((word & 0xFFFF0000) | 0x3210));
  return value;
}

/// Loads `word` if `wanted`, for values that this SM reads once. The compiler leaves the load where it stands.
__device__ __forceinline__ void load_past_l1(uint4& word, const uint4* address, bool wanted) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];}"
               : "+r"(word.x), "+r"(word.y), "+r"(word.z), "+r"(word.w)
               : "l"(address), "r"(std::uint32_t{wanted})
               : "memory");
}

__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// Address and size are multiples of 16. Before sm_90 it does nothing.
__device__ __forceinline__ void prefetch_to_l2([[maybe_unused]] const void* address,
                                               [[maybe_unused]] std::uint32_t bytes) {
#if EVERKERNEL_BULK_COPY
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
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

__device__ __forceinline__ void sync_helper_warps() {
  asm volatile("bar.sync 2, %0;" ::"n"(kBlockThreads - kStreamingThreads) : "memory");
}

/// The compute warps' barrier, which also tells whether `value` is true in all of them.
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

/// A whole warp calls it, and it is true for one lane. The compiler then knows that what follows is done once.
__device__ __forceinline__ bool is_chosen_lane() {
#if __CUDA_ARCH__ >= 900
  std::uint32_t chosen;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen != 0;
#else
  return threadIdx.x % 32 == 0;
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

  /// A whole warp calls it, and if `wanted`, one of its lanes arrives.
  __device__ void arrive_once(bool wanted) { arrive(is_chosen_lane() && wanted); }

  __device__ void arrive(bool wanted) {
    asm volatile(
        "{.reg .pred p; .reg .b64 state; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared.b64 state, [%0];}" ::"r"(
            shared_address(this)),
        "r"(std::uint32_t{wanted})
        : "memory");
  }

// The text of an `asm` must be a literal.
#define EVERKERNEL_ASK_BARRIER(how)                                                 \
  asm volatile("{.reg .pred p; setp.eq.u32 p, %3, 0; @!p mbarrier." how             \
               ".parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"             \
               : "=r"(passed)                                                       \
               : "r"(shared_address(this)), "r"(parity), "r"(std::uint32_t{asking}) \
               : "memory")

  /// Does not wait. A lane that is not `asking` touches nothing and is told yes.
  __device__ bool has_passed_already(std::uint32_t parity, bool asking) {
    std::uint32_t passed;
    EVERKERNEL_ASK_BARRIER("test_wait");
    return passed != 0;
  }

  /// The same, but it may wait a moment.
  __device__ bool has_passed(std::uint32_t parity, bool asking = true) {
#if __CUDA_ARCH__ >= 900
    std::uint32_t passed;
    EVERKERNEL_ASK_BARRIER("try_wait");
    return passed != 0;
#else
    return has_passed_already(parity, asking);
#endif
  }
#undef EVERKERNEL_ASK_BARRIER

  /// A whole warp calls it, for kCount pieces that are `stride` apart.
  template <int kCount>
  __device__ void copy(void* to, const void* from, std::uint32_t bytes, std::size_t stride,
                       [[maybe_unused]] bool rereads) {
#if EVERKERNEL_BULK_COPY
    if (!is_chosen_lane() || bytes == 0) return;
#pragma unroll
    for (std::uint32_t piece = 0; piece < kCount; ++piece) {
      start_bulk_copy(shared_address(to) + piece * bytes, static_cast<const char*>(from) + piece * stride, bytes,
                      rereads);
    }
#else
#pragma unroll 1
    for (std::uint32_t piece = 0; piece < kCount; ++piece) {
      const char* source = static_cast<const char*>(from) + piece * stride;
#pragma unroll 4
      for (std::uint32_t at = threadIdx.x % 32 * 16; at < bytes; at += 32 * 16) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to) + piece * bytes + at),
                     "l"(source + at)
                     : "memory");
      }
    }
#endif
  }

  /// A whole warp calls it, and its first `count` lanes each name a piece.
  __device__ void gather(void* to, const void* from, std::uint32_t bytes, std::uint32_t count, bool rereads,
                         [[maybe_unused]] std::uint32_t lane) {
#if EVERKERNEL_BULK_COPY
    if (lane < count && bytes > 0) start_bulk_copy(shared_address(to) + lane * bytes, from, bytes, rereads);
#else
#pragma unroll 1
    for (std::uint32_t piece = 0; piece < count; ++piece) {
      const std::uint64_t address = __shfl_sync(0xFFFFFFFF, reinterpret_cast<unsigned long long>(from), piece);
      copy<1>(static_cast<char*>(to) + piece * bytes, reinterpret_cast<const void*>(address), bytes, 0, rereads);
    }
#endif
  }

  /// A whole warp calls it, with one lane that `leads` if it is `wanted`. The phase ends when that warp's `bytes`
  /// have landed.
  __device__ void arrive_after_copies([[maybe_unused]] std::uint32_t bytes, [[maybe_unused]] bool wanted, bool leads) {
#if EVERKERNEL_BULK_COPY
    asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;}" ::"r"(
                     shared_address(this)),
                 "r"(bytes), "r"(std::uint32_t{leads})
                 : "memory");
#else
    if (wanted) asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
    if (leads)
      asm volatile("{.reg .b64 state; mbarrier.arrive.shared.b64 state, [%0];}" ::"r"(shared_address(this)) : "memory");
#endif
  }

  /// All of a phase: the first `pieces.count` of up to Pieces::kMost. With bulk copies one lane calls it, else a warp.
  template <class Pieces>
  __device__ void take(void* to, const Pieces& pieces) {
#pragma unroll
    for (int i = 0; i < Pieces::kMost; ++i) {
      if (i == pieces.count) break;
#if EVERKERNEL_BULK_COPY
      start_bulk_copy(shared_address(to) + i * pieces.bytes, pieces.source(i), pieces.bytes, pieces.rereads);
#else
      copy<1>(static_cast<char*>(to) + i * pieces.bytes, pieces.source(i), pieces.bytes, 0, pieces.rereads);
#endif
    }
    arrive_after_copies(pieces.count * pieces.bytes, true, EVERKERNEL_BULK_COPY || threadIdx.x % 32 == 0);
  }

 private:
#if EVERKERNEL_BULK_COPY
  __device__ void start_bulk_copy(std::uint32_t to, const void* from, std::uint32_t bytes, bool rereads) {
    // The values that CUTLASS passes. Those of `createpolicy` would keep four registers for the kernel's whole life.
    constexpr std::uint64_t kEvictFirst = 0x12F0000000000000, kEvictNormal = 0x1000000000000000;
    asm volatile("cp.async.bulk." EVERKERNEL_OWN_SHARED
                 ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(to),
                 "l"(from), "r"(bytes), "r"(shared_address(this)), "l"(rereads ? kEvictNormal : kEvictFirst)
                 : "memory");
  }
#endif

  std::uint64_t state_;
};

}  // namespace everkernel::detail
