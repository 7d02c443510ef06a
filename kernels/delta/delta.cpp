#include "kernels/delta/delta.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include "kernels/built_in.hpp"

namespace everkernel::detail {
namespace {

float swish(float value) { return value / (1 + std::exp(-value)); }

void scale_to_length(std::span<float> values, float length) {
  const float squares = std::inner_product(values.begin(), values.end(), values.begin(), 0.0F);
  for (float& value : values) value *= length / std::sqrt(squares + kDeltaLengthEpsilon);
}

/// One value head of one sequence.
class CpuDeltaHead {
 public:
  CpuDeltaHead(const DeltaShape& shape, const DeltaArguments& arguments, int head, int from)
      : shape_(shape), on_(arguments), head_(head), state_(shape.head_floats()) {
    if (from != StateRow::kNone) std::copy_n(on_.state(shape, from, head), state_.size(), state_.begin());
  }

  /// Returns the head's output.
  std::vector<float> advance(int row) {
    std::vector<float> channels = convolve(row);
    const std::span query(channels.data(), shape_.key_dim);
    const std::span key(&channels[shape_.key_dim], shape_.key_dim);
    scale_to_length(query, 1 / std::sqrt(static_cast<float>(shape_.key_dim)));
    scale_to_length(key, 1);
    const float strength = 1 / (1 + std::exp(-*on_.rate(shape_, row, head_, false)));
    const double step = *on_.rate(shape_, row, head_, true) + on_.constants[shape_.value_heads + head_];
    const double softplus = std::max(step, 0.0) + std::log1p(std::exp(-std::abs(step)));
    const auto decay = static_cast<float>(std::exp(-std::exp(on_.constants[head_]) * softplus));

    std::vector<float> output(shape_.value_dim);
    for (std::size_t column = 0; column < output.size(); ++column) {
      const std::span memory(&state_[column * key.size()], key.size());
      const float recalled = decay * std::inner_product(key.begin(), key.end(), memory.begin(), 0.0F);
      const float correction = strength * (channels[2 * key.size() + column] - recalled);
      for (std::size_t i = 0; i < key.size(); ++i) memory[i] = decay * memory[i] + key[i] * correction;
      output[column] = std::inner_product(query.begin(), query.end(), memory.begin(), 0.0F);
    }
    if (const int to = on_.state_rows[row].to; to >= 0) std::ranges::copy(state_, on_.state(shape_, to, head_));

    const float squares = std::inner_product(output.begin(), output.end(), output.begin(), 0.0F);
    const float factor = 1 / std::sqrt(squares / static_cast<float>(output.size()) + on_.norm_epsilon);
    const float* gains = &on_.constants[std::size_t{2} * shape_.value_heads];
    for (std::size_t i = 0; i < output.size(); ++i) output[i] *= factor * gains[i] * channels[shape_.convolved() + i];
    return output;
  }

 private:
  std::vector<float> convolve(std::size_t row) {
    std::vector<float> channels(shape_.channels());
    for (int channel = 0; channel < shape_.channels(); ++channel) {
      const std::size_t column = shape_.column(head_, channel);
      float input = on_.input[row * shape_.columns() + column];
      float sum = channel < shape_.convolved() ? 0 : input;
      for (int age = 0; age < shape_.taps && channel < shape_.convolved(); ++age) {
        sum += on_.convolution[(column + 1) * shape_.taps - 1 - age] * input;
        const int older = shape_.key_dim * shape_.value_dim + age * shape_.convolved() + channel;
        if (age + 1 < shape_.taps) std::swap(input, state_[older]);
      }
      channels[channel] = swish(sum);
    }
    return channels;
  }

  const DeltaShape& shape_;
  const DeltaArguments& on_;
  int head_;
  std::vector<float> state_;
};

template <class Number>
void delta_rule_on_cpu(const DeltaShape& shape, const DeltaArguments& on, Tile tile) {
  for (std::size_t item = tile.index; item < on.rows.size() * shape.value_heads; item += tile.count) {
    std::size_t row = item / shape.value_heads;
    const auto head = static_cast<int>(item % shape.value_heads);
    if (on.rows[row].position < 0 || on.continues(row)) continue;
    CpuDeltaHead state(shape, on, head, on.state_rows[row].from);
    do {
      Number* output = on.output.as<Number>() + (row * shape.value_heads + head) * shape.value_dim;
      std::ranges::transform(state.advance(static_cast<int>(row)), output, [](float value) { return Number(value); });
    } while (on.continues(++row));
  }
}

}  // namespace

void check_delta_shape(const DeltaShape& shape) {
  require_range("The number of a DeltaNet's key heads", shape.key_heads, 1, 256);
  require_range("The number of a DeltaNet's value heads", shape.value_heads, 1, 256);
  require_range("The length of a DeltaNet's convolution", shape.taps, 2, kMostDeltaTaps);
  require_rule(shape.value_heads % shape.key_heads == 0, "A DeltaNet's key heads must divide its value heads.");
  for (const int size : {shape.key_dim, shape.value_dim}) {
    require_range("The size of a DeltaNet's heads", size, 16, kMostDeltaDim);
    require_rule(size % 16 == 0, "The size of a DeltaNet's heads must be a multiple of 16.");
  }
}

Task gated_delta_rule(const DeltaShape& shape, DataType type, const DeltaArguments& arguments) {
  const auto tiles = [shape](const DeltaArguments& on, int sms) {
    return std::min<std::size_t>(sms, on.rows.size() * shape.value_heads);
  };
  const auto cpu = [shape, type](const DeltaArguments& on, Tile tile) {
    type == DataType::bf16 ? delta_rule_on_cpu<Bf16>(shape, on, tile) : delta_rule_on_cpu<Fp16>(shape, on, tile);
  };
  return built_in<DeltaArguments>(
      "kernels/delta/delta.cuh",
      {.name = "GatedDeltaRule",
       .scope = Scope::streaming,
       .parameters = {parameter(type), parameter(shape.key_heads), parameter(shape.value_heads),
                      parameter(shape.key_dim), parameter(shape.value_dim), parameter(shape.taps)},
       .tiles = tiles,
       .cpu = cpu})(arguments);
}

}  // namespace everkernel::detail
