// How the kernel checks and calls a task type.
#pragma once

#include <everkernel/block.cuh>
#include <everkernel/fingerprint.hpp>
#include <everkernel/streaming.cuh>

#include <device/traits.hpp>

#ifdef EVERKERNEL_CHECKED
#include <device/checked_indices.cuh>
#endif
#ifdef EVERKERNEL_PASSES
#include <device/passes.cuh>
#endif

namespace everkernel::detail {

template <class Type>
concept HasArguments = requires {
  typename Type::Arguments;
};

/// A type whose arguments the host has declared.
template <class Type, class Declared>
struct WithArguments : Type {
  using Arguments = Declared;
};

template <class Type, class Declared>
using Completed = Conditional<HasArguments<Type>, Type, WithArguments<Type, Declared>>;

/// For `decltype(view.data())`.
template <class Pointer>
inline constexpr std::size_t kAlignmentAt = 1;
template <class T>
inline constexpr std::size_t kAlignmentAt<T*> = element_alignment<T>();

template <class Type>
concept HasShared = requires {
  typename Type::Shared;
};

// By name alone, so that a `load` with the wrong parameters is an error and not ignored.
template <class Type>
concept HasLoad = requires {
  &Type::load;
};

template <class Type>
concept IsCompiledApart = requires {
  requires static_cast<bool>(Type::kCompiledApart);
};

template <class Type>
__device__ constexpr bool arguments_match(std::uint64_t host_fingerprint) {
  if constexpr (HasArguments<Type>) return fingerprint<typename Type::Arguments>() == host_fingerprint;
  return true;
}

/// Counts the padding that it may need.
template <class Type>
__device__ constexpr std::size_t shared_bytes_of() {
  if constexpr (HasShared<Type>) {
    using Shared = typename Type::Shared;
    return sizeof(Shared) + (alignof(Shared) > kCacheLine ? alignof(Shared) - kCacheLine : 0);
  }
  return 0;
}

template <class Type>
__device__ constexpr int stage_capacity_of() {
  if constexpr (requires { Type::kStageCapacity; }) {
    static_assert(Type::kStageCapacity <= kMaxStageCapacity, "kStageCapacity is at most 20 KiB.");
    if (Type::kStageCapacity > kStageBytes) return round_up(Type::kStageCapacity, kCacheLine);
  }
  return kStageBytes;
}

template <class Type, bool kStreaming>
__device__ constexpr bool can_run() {
  using Given = Conditional<kStreaming, StreamingTile&, Tile>;
  if constexpr (HasShared<Type>) {
    return requires(const typename Type::Arguments& a, Given tile, typename Type::Shared& s) { Type::run(a, tile, s); };
  } else {
    return requires(const typename Type::Arguments& a, Given tile) { Type::run(a, tile); };
  }
}

template <class Type>
__device__ __forceinline__ const typename Type::Arguments& arguments_of(const Work& work) {
#ifdef EVERKERNEL_CHECKED
  begin_checked_tile(work);
#endif
  using Arguments = typename Type::Arguments;
  if constexpr (sizeof(Arguments) <= kStagedArgumentBytes) {
    return *reinterpret_cast<const Arguments*>(work.staged);
  } else {
    return *reinterpret_cast<const Arguments*>(in_global_memory(work.arguments));
  }
}

__device__ __forceinline__ Tile tile_of([[maybe_unused]] const Work& work, TileNumber tile) {
#ifdef EVERKERNEL_DYNAMIC
  return {tile.index, tile.count, work.instruction.iteration};
#else
  return {tile.index, tile.count};
#endif
}

/// `memory` is aligned to kCacheLine.
template <class Type, class Given>
__device__ __forceinline__ void call_run(const Work& work, Given& tile, Byte* memory) {
  if constexpr (HasShared<Type>) {
    using Shared = typename Type::Shared;
    if constexpr (alignof(Shared) > kCacheLine) memory += -shared_address(memory) % alignof(Shared);
    Type::run(arguments_of<Type>(work), tile, *reinterpret_cast<Shared*>(memory));
  } else {
    Type::run(arguments_of<Type>(work), tile);
  }
}

/// `number` is that of its Work.
template <class Type>
__device__ __forceinline__ void call_block_tile(std::uint32_t number, TileNumber given) {
#ifdef EVERKERNEL_ALONE
  // The JIT reads this from the PTX.
  constexpr int kBytes = shared_bytes_of<Type>();
  asm volatile("// everkernel: %0 bytes of Shared" ::"n"(kBytes));
  given = {marked(given.index), marked(given.count)};
#endif
  const Work& work = block_state().work[number % kWorkSlots];
  const auto run = [&](Tile tile) { call_run<Type>(work, tile, task_memory()); };
#ifdef EVERKERNEL_PASSES
  Passes::take(arguments_of<Type>(work), tile_of(work, given), run);
#else
  run(tile_of(work, given));
#endif
}

template <class Type>
__device__ __forceinline__ void call_load(const Work& work, TileNumber tile, RingWriter& ring) {
  if constexpr (HasLoad<Type>) {
    constexpr int kCapacity = stage_capacity_of<Type>();
    int bytes_in_flight = kDefaultBytesInFlight / 128 * kCapacity / (kStageBytes / 128);
    if constexpr (requires { Type::kBytesInFlight; }) bytes_in_flight = Type::kBytesInFlight;
    LoadingTile loading(tile_of(work, tile), ring, kCapacity, bytes_in_flight);
    Type::load(arguments_of<Type>(work), loading);
  }
}

template <class Type>
__device__ __forceinline__ void call_prefetch(const Work& work, TileNumber tile) {
  if constexpr (requires { requires static_cast<bool>(Type::kPrefetches); })
    Type::prefetch(arguments_of<Type>(work), tile_of(work, tile));
}

template <class Variants>
__device__ constexpr bool has_streaming_types() {
  bool has = false;
  for (int variant = 0; variant < Variants::kCount; ++variant) {
    Variants::streaming(variant, [&]<class Type>() { has = true; });
  }
  return has;
}

template <class Variants>
__device__ constexpr bool wants_registers() {
  bool wants = false;
  for (int variant = 0; variant < Variants::kCount; ++variant) {
    Variants::streaming(variant, [&]<class Type>() {
      if constexpr (requires { Type::kMoreRegisters; }) wants = wants || Type::kMoreRegisters;
    });
  }
  return wants;
}

/// The ring has what the largest streaming task's scratch leaves, in stages as large as any task asks for.
template <class Variants>
__device__ constexpr RingShape ring_shape() {
  int scratch = 0, stage_bytes = kStageBytes;
  for (int variant = 0; variant < Variants::kCount; ++variant) {
    Variants::streaming(variant, [&]<class Type>() {
      const int bytes = shared_bytes_of<Type>();
      if (bytes > scratch) scratch = bytes;
      if (stage_capacity_of<Type>() > stage_bytes) stage_bytes = stage_capacity_of<Type>();
    });
  }
  const int stages = (kSharedBytes - scratch) / stage_bytes;
  return {stages < kMaxStages ? stages : kMaxStages, stage_bytes};
}

}  // namespace everkernel::detail
