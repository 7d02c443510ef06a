#include "kernels/norm/norm.hpp"

#include <cmath>
#include <limits>

#include "kernels/built_in.hpp"
#include "kernels/norm/norm_arguments.hpp"

namespace everkernel::detail {
namespace {

std::size_t count_rows(const NormArguments& arguments, int /*sms*/) {
  return arguments.output.size() / arguments.gains.size();
}

void norm_on_cpu(const NormArguments& arguments, Tile tile) {
  if (!arguments.is_live(tile.index)) return;
  const std::size_t columns = arguments.gains.size();
  const float* input = &arguments.input[tile.index * columns];
  float* output = &arguments.output[tile.index * columns];

  double squares = 0;
  for (std::size_t i = 0; i < columns; ++i) squares += input[i] * input[i];
  const auto scale = static_cast<float>(1 / std::sqrt(squares / static_cast<double>(columns) + arguments.epsilon));
  for (std::size_t i = 0; i < columns; ++i) output[i] = input[i] * scale * arguments.gains[i];
}

}  // namespace

Task rms_norm(const RmsNorm& description) {
  constexpr int kMost = std::numeric_limits<int>::max();
  require_range("RmsNorm::rows", description.rows, 1, kMost);
  require_range("The size of RmsNorm::gains", static_cast<std::int64_t>(description.gains.size()), 1, kMost);
  const std::size_t count = description.rows * description.gains.size();
  require_bytes("RmsNorm::input", description.input, count * sizeof(float), alignof(float));
  require_bytes("RmsNorm::output", description.output, count * sizeof(float), alignof(float));

  const auto type =
      built_in<NormArguments>("kernels/norm/norm.cuh",
                              {.name = "NormRows", .scope = Scope::streaming, .tiles = count_rows, .cpu = norm_on_cpu});
  return type({.input = description.input.slice(0, count),
               .gains = description.gains,
               .output = description.output.slice(0, count),
               .live_rows = description.live_rows.slice(0, 1),
               .epsilon = description.epsilon});
}

}  // namespace everkernel::detail
