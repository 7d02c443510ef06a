// Places a Graph's tiles on SMs and writes each SM's instruction list.
#pragma once

#include <span>
#include <vector>

#include "device/protocol/layout.hpp"
#include "runtime/graph/dependencies.hpp"

namespace everkernel::detail {

/// What placement needs to know of a task besides its dependencies.
struct TaskShape {
  std::uint16_t variant;
  std::uint32_t tiles;
};

/// As an Instruction holds it. Throws InvalidArgument if the type asks for too many, or could change its own TileCount.
std::uint32_t count_tiles(const TypeRecord& type, const void* arguments, int sms, int by_default);

/// How many of the `sms` get an instruction of a task with so many tiles. All pass a grid task's gate.
std::uint32_t stride_of(const TypeRecord& type, std::uint32_t tiles, std::size_t sms);

/// The flags that follow from the type alone.
std::uint16_t flags_of(const TypeRecord& type);

struct Placement {
  /// One for each SM in each segment, none empty, each in the Graph's order, which rules out deadlock.
  std::vector<std::vector<Instruction>> lists;
  std::vector<std::byte> arguments;
};

Placement place(const Dependencies& graph, std::span<const TaskShape> shapes, int sms,
                std::span<const Branch> branches = {});

}  // namespace everkernel::detail
