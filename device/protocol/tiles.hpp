// How many tiles a block task has, and which of them an SM runs next.
#pragma once

#include <device/protocol/atomics.hpp>
#include <device/protocol/layout.hpp>

namespace everkernel::detail {

/// A Tile without its iteration, where registers or shared memory are scarce.
struct TileNumber {
  std::uint32_t index;
  std::uint32_t count;
};

/// Only once the task's dependencies are met.
EVERKERNEL_PORTABLE std::uint32_t tiles_of(const Work& work) {
  const Instruction& instruction = work.instruction;
  if (instruction.tiles < kCountedTiles) return instruction.tiles;
  const Byte* arguments = instruction.argument_bytes <= kStagedArgumentBytes ? work.staged : work.arguments;
  const std::uint32_t tiles = (*reinterpret_cast<const TileCount*>(arguments + (instruction.tiles - kCountedTiles)))[0];
  return tiles < kMaxTiles ? tiles : kMaxTiles;
}

/// Each of a task's SMs begins with its own tile. If there are more `tiles` than SMs, one of its threads calls this
/// once for each tile that it runs, and gets the next, or a number past the last. That makes `tiles` calls in all, so
/// the counter ends at zero again.
EVERKERNEL_PORTABLE std::uint32_t claim_tile(const Launch& launch, const Work& work, std::uint32_t tiles) {
  const Instruction& instruction = work.instruction;
  std::uint32_t& claims = work.counters != nullptr
                              ? work.counters[std::size_t{instruction.task} * kCounterStride + kClaimsOffset]
                              : launch.device->control.claims;
  return instruction.stride + fetch_increment(claims, tiles - 1);
}

}  // namespace everkernel::detail
