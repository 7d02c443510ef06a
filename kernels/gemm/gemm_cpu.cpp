#include "kernels/gemm/gemm_cpu.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <vector>

#include "kernels/built_in.hpp"

namespace everkernel::detail {
namespace {

using Arguments = GemmArguments<const void*>;

// In a packed block, each 32 elements hold row r and row r + 8, over the same columns whatever r is.
constexpr std::size_t kRun = 2 * kBlockSide;

/// One row of input, normalised and rounded like the device's, with each value at both of its places in a run.
std::vector<float> spread_input(const GemmTypes& types, const Arguments& arguments, std::size_t row) {
  std::vector<float> values(types.inputs);
  with_type(types.input, [&]<class T>(T) {
    const T* input = arguments.input.as<const T>() + row * values.size();
    std::transform(input, input + values.size(), values.begin(), [](T value) { return static_cast<float>(value); });
  });
  if (!arguments.norm.empty()) {
    const float squares = std::inner_product(values.begin(), values.end(), values.begin(), 0.0F);
    const float scale = 1 / std::sqrt(squares / static_cast<float>(values.size()) + arguments.norm_epsilon);
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = values[i] * scale * arguments.norm[i];
  }
  std::vector<float> spread(ceil_div(types.inputs, kBlockSide) * kRun);
  with_type(types.weights, [&]<class T>(T) {
    for (std::size_t i = 0; i < values.size(); ++i) {
      float* run = &spread[i / kBlockSide * kRun];
      run[fragment_index(0, i % kBlockSide)] = run[fragment_index(8, i % kBlockSide)] =
          static_cast<float>(T(values[i]));
    }
  });
  return spread;
}

std::array<float, kBlockSide> multiply(const std::vector<float>& strip, const std::vector<float>& input) {
  std::array<float, kBlockSide> sums{};
  for (std::size_t row = 0; row < 8; ++row) {
    std::array<float, kRun> products{};
    const float* weights = &strip[row * kRun];
    for (const float* values = input.data(); values != input.data() + input.size(); values += kRun) {
      for (std::size_t i = 0; i < kRun; ++i) products[i] += weights[i] * values[i];
      if (values + kRun != input.data() + input.size()) weights += kBlockElements;
    }
    for (std::size_t i = 0; i < kRun; ++i) sums[row + i / 2 % 2 * 8] += products[i];
  }
  return sums;
}

void finish(const GemmTypes& types, const Arguments& arguments, std::size_t row, std::size_t strip,
            const std::array<float, kBlockSide>& sums) {
  const std::size_t outputs = arguments.outputs;
  const std::size_t width = types.gated ? 8 : kBlockSide;
  const auto bias = [&](std::size_t index) { return arguments.bias.empty() ? 0.0F : arguments.bias[index]; };
  for (std::size_t i = 0, column = strip * width; i < width && column < outputs; ++i, ++column) {
    float value = sums[i] + bias(column);
    if (types.gated) value = value / (1 + std::exp(-value)) * (sums[i + 8] + bias(outputs + column));
    if (!arguments.residual.empty()) value += arguments.residual[row * outputs + column];
    with_type(types.output, [&]<class T>(T) { arguments.output.as<T>()[row * outputs + column] = T(value); });
  }
}

}  // namespace

void gemm_on_cpu(const GemmTypes& types, const Arguments& arguments, Tile tile) {
  const int rows = arguments.live_rows.empty() ? arguments.rows : std::min(arguments.live_rows[0], arguments.rows);
  if (rows <= 0) return;
  std::vector<std::vector<float>> inputs(rows);
  for (std::size_t row = 0; row < inputs.size(); ++row) inputs[row] = spread_input(types, arguments, row);

  std::vector<float> weights(static_cast<std::size_t>(ceil_div(types.inputs, kBlockSide)) * kBlockElements);
  const auto [begin, end] = tile.share(arguments.strips);
  for (std::size_t strip = begin; strip < end; ++strip) {
    with_type(types.weights, [&]<class T>(T) {
      const T* packed = static_cast<const T*>(arguments.weights) + strip * weights.size();
      std::transform(packed, packed + weights.size(), weights.begin(),
                     [](T value) { return static_cast<float>(value); });
    });
    for (std::size_t row = 0; row < inputs.size(); ++row)
      finish(types, arguments, row, strip, multiply(weights, inputs[row]));
  }
}

}  // namespace everkernel::detail
