#include "kernels/random/random.hpp"

#include "kernels/built_in.hpp"

namespace everkernel::detail {
namespace {

void fill_on_cpu(const RandomArguments& arguments, Tile tile) {
  const std::uint32_t columns = arguments.weights.columns;
  const auto [begin, end] = tile.share(arguments.rows);
  for (std::size_t row = begin; row < end; ++row) {
    for (std::uint32_t column = 0; column < columns; ++column) {
      arguments.output[row * columns + column] = Bf16(arguments.weights(arguments.first_row + row, column));
    }
  }
}

}  // namespace

Task fill_random(Span<Bf16> output, RandomWeights weights, std::uint32_t first_row) {
  const auto type = built_in<RandomArguments>("kernels/random/random.cuh", {.name = "FillRandom", .cpu = fill_on_cpu});
  return type({output, weights, first_row, static_cast<std::uint32_t>(output.size() / weights.columns)});
}

}  // namespace everkernel::detail
