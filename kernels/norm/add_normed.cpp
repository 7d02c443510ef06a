#include "kernels/norm/add_normed.hpp"

#include <everkernel/tile.hpp>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <limits>
#include <numeric>
#include <vector>

#include "kernels/built_in.hpp"

namespace everkernel::detail {
namespace {

std::vector<float> normed_row(const AddNormedArguments& on, const float* values, const float* gains) {
  const double squares = std::inner_product(values, values + on.width, values, 0.0);
  const auto factor = static_cast<float>(1 / std::sqrt(squares / on.width + on.epsilon));
  std::vector<float> normed(on.width);
  for (int i = 0; i < on.width; ++i) normed[i] = values[i] * factor * gains[i];
  return normed;
}

/// What the outer norm is given.
std::vector<float> joined_row(const AddNormedArguments& on, std::size_t first) {
  if (on.second.empty()) return {&on.first[first], &on.first[first] + on.width};
  std::vector<float> sum = normed_row(on, &on.first[first], on.inner_gains.data());
  const std::vector<float> other = normed_row(on, &on.second[first], &on.inner_gains[on.width]);
  for (int i = 0; i < on.width; ++i) sum[i] += other[i];
  return sum;
}

void add_normed_on_cpu(const AddNormedArguments& on, Tile tile) {
  const float scale = on.scale.empty() ? 1 : on.scale[0];
  const auto [begin, end] = tile.share(on.rows.size());
  for (std::size_t row = begin; row < end; ++row) {
    const std::size_t first = row * on.width;
    if (on.rows[row].position < 0) {
      std::fill_n(&on.output[first], on.width, 0.0F);
      continue;
    }
    const std::vector<float> normed = normed_row(on, joined_row(on, first).data(), on.gains.data());
    for (int i = 0; i < on.width; ++i) on.output[first + i] = (on.residual[first + i] + normed[i]) * scale;
  }
}

}  // namespace

Task add_normed(const AddNormedArguments& arguments) {
  require_rule(arguments.output.size() <= std::numeric_limits<int>::max(), "A norm has too many rows for its width.");
  const auto tiles = [](const AddNormedArguments& given, int sms) {
    return std::min<std::size_t>(sms, given.rows.size());
  };
  return built_in<AddNormedArguments>("kernels/norm/add_normed.cuh",
                                      {.name = "AddNormed",
                                       .scope = Scope::streaming,
                                       .parameters = {parameter(!arguments.second.empty())},
                                       .tiles = tiles,
                                       .cpu = add_normed_on_cpu})(arguments);
}

}  // namespace everkernel::detail
