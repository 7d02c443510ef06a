#include "jit/architectures.hpp"

#include <everkernel/error.hpp>
#include <everkernel/tile.hpp>

#include <fmt/core.h>

#include <algorithm>
#include <charconv>

namespace everkernel::detail {
namespace {

constexpr Architecture kArchitectures[] = {
    {80, 163, 2, kOldestNvrtc}, {86, 99, 2, kOldestNvrtc}, {87, 163, 2, kOldestNvrtc}, {89, 99, 2, kOldestNvrtc},
    {90, 227, 2, kOldestNvrtc}, {100, 227, 4, {12, 8}},    {103, 227, 4, {12, 9}},     {110, 227, 2, {13, 0}},
    {120, 99, 2, {12, 8}},      {121, 99, 2, {12, 9}}};

/// Also takes the forms of nvcc, CMake and PyTorch: sm_90a, 90-real and 9.0+PTX.
int read_architecture(const std::string_view entry) {
  std::string text(entry);
  for (const std::string_view prefix : {"sm_", "sm", "compute_"}) {
    if (text.starts_with(prefix)) text.erase(0, prefix.size());
  }
  for (const std::string_view suffix : {"+PTX", "-real", "-virtual", "a", "f"}) {
    if (text.ends_with(suffix)) text.resize(text.size() - suffix.size());
  }
  if (text.size() >= 3 && text[text.size() - 2] == '.') text.erase(text.size() - 2, 1);

  int number = 0;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, number).ptr != end || number < 10 || number > 999) {
    throw InvalidArgument(fmt::format("\"{}\" is no GPU architecture. Write it as 89, sm_89 or 8.9.", entry));
  }
  if (number < kOldestArchitecture) {
    throw InvalidArgument(fmt::format("sm_{} is too old: everkernel needs sm_80 or newer.", number));
  }
  return number;
}

}  // namespace

Architecture architecture_numbered(int number) {
  const auto* found = std::ranges::find(kArchitectures, number, &Architecture::number);
  return found != std::end(kArchitectures) ? *found : Architecture{number, 99, 2, {}};
}

std::vector<int> read_architectures(std::string_view list) {
  std::vector<int> numbers;
  const auto add = [&](int number) {
    if (std::ranges::count(numbers, number) == 0) numbers.push_back(number);
  };
  while (!list.empty()) {
    const std::string_view entry = list.substr(0, list.find_first_of(",; \t\r\n"));
    list.remove_prefix(std::min(entry.size() + 1, list.size()));
    if (entry == "all") {
      for (const Architecture& architecture : kArchitectures) add(architecture.number);
    } else if (!entry.empty()) {
      add(read_architecture(entry));
    }
  }
  if (numbers.empty()) throw InvalidArgument("The list of architectures is empty. Write it like 80,86,90.");
  return numbers;
}

int block_shared_bytes(const Target& target, int blocks) {
  constexpr int kDriversBytes = 1024;  // In each block.
  constexpr int kStep = 128;
  const int others = target.static_shared_bytes + kDriversBytes;
  return (target.shared_bytes + others) / blocks / kStep * kStep - others;
}

Target usual_target(int architecture) {
  const Architecture usual = architecture_numbered(architecture);
  return {architecture, usual.shared_kib * 1024, usual.stages_in_flight * kStageBytes};
}

}  // namespace everkernel::detail
