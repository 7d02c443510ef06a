#include "runtime/executor/program.hpp"

#include <algorithm>
#include <cstring>

namespace everkernel::detail {
namespace {

// An image is the lists, the counters, the arguments and the instructions, in this order.
struct Offsets {
  std::size_t counters;
  std::size_t arguments;
  std::size_t instructions;
};

Offsets offsets_of(const ProgramState& program) {
  const std::size_t counters = round_up(program.placement.lists.size() * sizeof(InstructionList), kCacheLine);
  const std::size_t arguments = counters + program.shapes.size() * kCacheLine;
  return {counters, arguments, round_up(arguments + program.placement.arguments.size(), kCacheLine)};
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

  std::size_t at = offsets.instructions;
  for (std::size_t sm = 0; sm < placement.lists.size(); ++sm) {
    put(sm * sizeof(InstructionList),
        InstructionList{reinterpret_cast<const Instruction*>(base + at),
                        reinterpret_cast<std::uint32_t*>(base + offsets.counters), base + offsets.arguments,
                        static_cast<std::uint32_t>(placement.lists[sm].size()), runs});
    for (Instruction instruction : placement.lists[sm]) {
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
