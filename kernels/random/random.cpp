#include "kernels/random/random.hpp"

#include "kernels/built_in.hpp"

namespace everkernel::detail {
namespace {

void fill_on_cpu(const RandomArguments& arguments, Tile tile) {
  const auto [begin, end] = tile.share(arguments.output.size());
  for (std::size_t i = begin; i < end; ++i) arguments.output[i] = Bf16(arguments.sequence[arguments.first + i]);
}

}  // namespace

Task fill_random(Span<Bf16> output, RandomSequence sequence, std::uint64_t first) {
  const auto type = built_in<RandomArguments>("kernels/random/random.cuh", {.name = "FillRandom", .cpu = fill_on_cpu});
  return type({.output = output, .sequence = sequence, .first = first});
}

}  // namespace everkernel::detail
