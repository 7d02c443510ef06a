// The device's half of the contract for block and grid tasks.
#pragma once

#include <everkernel/tile.hpp>

#include <device/protocol/layout.hpp>

namespace everkernel {

/// The most that a block or grid task's `Shared` may take on this GPU.
inline constexpr int kSharedBytes = EVERKERNEL_SHARED_BYTES - detail::kReservedSharedBytes;

// A type that sets TypeDefinition::blocks_per_sm may fit itself to these two.

/// How many blocks of this kernel can share an SM.
inline constexpr int kBlocksPerSm = EVERKERNEL_BLOCKS_PER_SM;

/// The most that a `Shared` may take without lowering that number.
#ifdef EVERKERNEL_BLOCK_SHARED_BYTES
inline constexpr int kBlockSharedBytes = EVERKERNEL_BLOCK_SHARED_BYTES - detail::kReservedSharedBytes;
#else
inline constexpr int kBlockSharedBytes = kSharedBytes;
#endif

namespace detail {

/// For the library's grid tasks. With less than 64 KiB their tiles would be too short, so they then ask for the whole
/// SM.
inline constexpr int kGridSharedBytes = kBlockSharedBytes >= 64 * 1024 ? kBlockSharedBytes : kSharedBytes;

}  // namespace detail

}  // namespace everkernel
