#include "kernels/clear/clear.hpp"

#include <algorithm>
#include <cstring>

#include "kernels/built_in.hpp"
#include "kernels/clear/arguments.hpp"

namespace everkernel::detail {

Task clear(Span<void> memory) {
  const auto on_cpu = [](const ClearArguments& arguments, Tile tile) {
    const auto [begin, end] = tile.share(arguments.memory.bytes());
    std::memset(arguments.memory.as<char>() + begin, 0, end - begin);
  };
  // Half of the SMs, so that the tasks beside it find others free.
  const auto tiles = [](const ClearArguments& arguments, int sms) {
    return arguments.memory.empty() ? 0 : std::max(1, sms / 2);
  };
  return built_in<ClearArguments>(
      "kernels/clear/clear.cuh", {.name = "Clear", .scope = Scope::streaming, .tiles = tiles, .cpu = on_cpu})({memory});
}

}  // namespace everkernel::detail
