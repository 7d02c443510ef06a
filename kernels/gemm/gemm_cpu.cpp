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
  std::vector<float> values(types.layout.columns);
  with_type(types.input, [&]<class T>(T) {
    const T* input = arguments.input.as<const T>() + row * values.size();
    std::transform(input, input + values.size(), values.begin(), [](T value) { return static_cast<float>(value); });
  });
  if (!arguments.norm.empty()) {
    const float squares = std::inner_product(values.begin(), values.end(), values.begin(), 0.0F);
    const float scale = 1 / std::sqrt(squares / static_cast<float>(values.size()) + arguments.norm_epsilon);
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = values[i] * scale * arguments.norm[i];
  }
  std::vector<float> spread(types.layout.padded_columns() / kBlockSide * kRun);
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

/// A strip's weights as floats, in the order of one that is not quantised.
template <class T>
void unpack(const PackedLayout& layout, const std::uint8_t* strip, std::vector<float>& weights) {
  if (layout.is(Quantization::none)) {
    const auto* packed = reinterpret_cast<const T*>(strip);
    std::transform(packed, packed + weights.size(), weights.begin(), [](T value) { return static_cast<float>(value); });
    return;
  }
  const PackedLayout plain{kBlockSide, 128, false, layout.quantization, layout.group};
  for (int first = 0; first < layout.padded_columns(); first += layout.group) {
    const std::uint8_t* unit = strip + std::size_t{1} * (first / 128) * layout.unit_bytes();
    for (int row = 0; row < kBlockSide; ++row) {
      const void* scale_at = unit + plain.scale_offset(row, first % 128);
      const bool fp8 = layout.is(Quantization::fp8);
      const float scale =
          fp8 ? *static_cast<const float*>(scale_at) : static_cast<float>(*static_cast<const T*>(scale_at));
      const int zero = fp8 ? 0 : unit[plain.zero_offset(row, first % 128)];
      for (unsigned column = first; static_cast<int>(column) < first + layout.group; ++column) {
        const unsigned at = layout.code_in_unit(row, column % 128);
        const float code = fp8 ? e4m3_value(unit[at]) : static_cast<float>((unit[at / 2] >> at % 2 * 4 & 15) - zero);
        weights[column / kBlockSide * kBlockElements + fragment_index(row, column % kBlockSide)] = code * scale;
      }
    }
  }
}

float activate(Activation activation, float value) {
  if (activation == Activation::none) return value;
  if (activation == Activation::silu) return value / (1 + std::exp(-value));
  return value * (1 + std::tanh(0.79788456F * (value + 0.044715F * value * value * value))) / 2;
}

void finish(const GemmTypes& types, const Arguments& arguments, std::size_t row, std::size_t strip,
            const std::array<float, kBlockSide>& sums) {
  const std::size_t outputs = arguments.outputs;
  const std::size_t width = types.layout.gated ? 8 : kBlockSide;
  const auto bias = [&](std::size_t index) { return arguments.bias.empty() ? 0.0F : arguments.bias[index]; };
  for (std::size_t i = 0, column = strip * width; i < width && column < outputs; ++i, ++column) {
    float value = activate(arguments.activation, sums[i] + bias(column));
    if (types.layout.gated) value *= sums[i + 8] + bias(outputs + column);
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

  std::vector<float> weights(std::size_t{kBlockSide} * types.layout.padded_columns());
  const auto [begin, end] = tile.share(arguments.strips);
  for (std::size_t strip = begin; strip < end; ++strip) {
    const auto* packed = static_cast<const std::uint8_t*>(arguments.weights) + strip * types.layout.strip_bytes();
    with_type(types.weights, [&]<class T>(T) { unpack<T>(types.layout, packed, weights); });
    for (std::size_t row = 0; row < inputs.size(); ++row)
      finish(types, arguments, row, strip, multiply(weights, inputs[row]));
  }
}

}  // namespace everkernel::detail
