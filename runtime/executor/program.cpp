#include "runtime/executor/program.hpp"

#include <algorithm>
#include <cstring>

namespace everkernel::detail {
namespace {

// An image is the lists, the branches, the counters, the arguments and the instructions, in this order.
struct Offsets {
  std::size_t branches;
  std::size_t counters;
  std::size_t arguments;
  std::size_t instructions;
};

Offsets offsets_of(const ProgramState& program) {
  const std::size_t branches = program.placement.lists.size() * sizeof(InstructionList);
  const std::size_t counters = round_up(branches + program.branches.size() * sizeof(Branch), kCacheLine);
  const std::size_t arguments = counters + program.shapes.size() * kCacheLine;
  return {branches, counters, arguments, round_up(arguments + program.placement.arguments.size(), kCacheLine)};
}

}  // namespace

std::size_t ProgramState::image_bytes() const {
  std::size_t bytes = offsets_of(*this).instructions;
  for (const auto& list : placement.lists) bytes += list.size() * sizeof(Instruction);
  return bytes;
}

std::vector<std::byte> ProgramState::image(std::uint32_t runs) const {
  std::vector<std::byte> image(image_bytes());
  const auto put = [&](std::size_t offset, const auto& value) { std::memcpy(&image[offset], &value, sizeof(value)); };
  const Offsets offsets = offsets_of(*this);
  auto* base = static_cast<Byte*>(memory.get());
  std::ranges::copy(placement.arguments, image.begin() + static_cast<std::ptrdiff_t>(offsets.arguments));
  for (std::size_t i = 0; i < branches.size(); ++i) put(offsets.branches + i * sizeof(Branch), branches[i]);

  std::size_t at = offsets.instructions;
  for (std::size_t list = 0; list < placement.lists.size(); ++list) {
    put(list * sizeof(InstructionList),
        InstructionList{reinterpret_cast<const Instruction*>(base + at),
                        reinterpret_cast<std::uint32_t*>(base + offsets.counters), base + offsets.arguments,
                        static_cast<std::uint32_t>(placement.lists[list].size()), runs});
    for (Instruction instruction : placement.lists[list]) {
      if (instruction.argument_bytes > 0) instruction.tiles = shapes[instruction.task].tiles;
      put(at, instruction);
      at += sizeof(Instruction);
      if (instruction.has(Instruction::kSignals)) {
        put(offsets.counters + std::size_t{instruction.task} * kCacheLine, runs * instruction.stride);
      }
    }
  }
  return image;
}

}  // namespace everkernel::detail
