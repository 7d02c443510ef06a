// The device's half of the contract for block and grid tasks.
#pragma once

#include <everkernel/tile.hpp>

#include <device/protocol/layout.hpp>

namespace everkernel {

/// The most that a block or grid task's `Shared` may take on this GPU.
inline constexpr int kSharedBytes = EVERKERNEL_SHARED_BYTES - detail::kReservedSharedBytes;

}  // namespace everkernel
