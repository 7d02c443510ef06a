#include "tests/kernels/gemm/gemm_trial.hpp"

#include <fmt/core.h>

#include <cmath>

namespace everkernel::test {
namespace {

// Large enough to matter beside the inputs' mean square.
constexpr float kEpsilon = 0.05F;
// What fp32 may lose, relative to the sum of the terms' sizes, and in a norm's scale or an exponential.
constexpr double kSumError = 4e-6;
constexpr double kFunctionError = 2e-5;

// Rows differ in size, so that one row's norm does not pass for another's.
Values random_rows(std::mt19937& engine, const GemmCase& given) {
  Values values;
  for (int row = 0; row < given.rows; ++row) {
    const Values more = random_values(engine, given.inputs, 0.5 + 0.125 * row, given.input);
    values.insert(values.end(), more.begin(), more.end());
  }
  return values;
}

Expected swiglu(Expected gate, Expected up) {
  constexpr double kSteepest = 1.1;
  const double silu = gate.value / (1 + std::exp(-gate.value));
  return {silu * up.value, kSteepest * gate.tolerance * (std::abs(up.value) + up.tolerance) +
                               std::abs(silu) * (up.tolerance + kFunctionError * std::abs(up.value))};
}

}  // namespace

GemmTrial::GemmTrial(const Runtime& runtime, const GemmCase& given)
    : case_(given),
      weight_rows_(given.gated ? 2 * given.outputs : given.outputs),
      engine_(given.rows + given.inputs + given.outputs),
      weights_(random_values(engine_, std::size_t{1} * weight_rows_ * given.inputs, 3 / std::sqrt(given.inputs),
                             given.source)),
      input_(random_rows(engine_, given)),
      gains_(random_values(engine_, given.norm ? given.inputs : 0, 2)),
      bias_(random_values(engine_, given.bias ? weight_rows_ : 0, 1)),
      residual_(random_values(engine_, given.residual ? given.rows * given.outputs : 0, 1)),
      source_buffer_(runtime, weights_, given.source),
      packed_buffer_(runtime, packed_bytes(weight_rows_, given.inputs) / 2, given.weights, 16),
      input_buffer_(runtime, input_, given.input),
      gains_buffer_(runtime, gains_),
      bias_buffer_(runtime, bias_),
      residual_buffer_(runtime, residual_),
      output_buffer_(runtime, given.rows * given.outputs, given.output) {
  for (double& weight : weights_) weight = rounded(weight, given.weights);
  reset();
}

std::vector<Task> GemmTrial::packing() const {
  const PackedMatrix matrix = description().weights;
  const int split = weight_rows_ / 3;
  const std::size_t split_bytes = size_of(case_.source) * split * case_.inputs;
  return {pack(matrix, {source_buffer_.bytes().slice(split_bytes), case_.source}, split),
          pack(matrix, {source_buffer_.bytes().slice(0, split_bytes), case_.source})};
}

Gemm GemmTrial::description() const {
  return {.weights = {packed_buffer_.bytes(), weight_rows_, case_.inputs, case_.weights, case_.gated},
          .rows = case_.rows,
          .input = input_buffer_.input(),
          .output = output_buffer_.output(),
          .norm = gains_buffer_.floats(),
          .norm_epsilon = kEpsilon,
          .bias = bias_buffer_.floats(),
          .residual = (case_.in_place ? output_buffer_ : residual_buffer_).floats(),
          .constant_weights = case_.constant_weights};
}

void GemmTrial::reset() {
  output_buffer_.poison();
  if (case_.in_place) output_buffer_.write(residual_);
}

Values GemmTrial::output() {
  packed_buffer_.read();
  return output_buffer_.read();
}

// An input that the norm leaves close to halfway between two 16-bit numbers may become either.
std::vector<Expected> GemmTrial::rounded_input(int row) const {
  const double* values = &input_[std::size_t{1} * row * case_.inputs];
  double squares = 0;
  for (int i = 0; i < case_.inputs; ++i) squares += values[i] * values[i];
  const double scale = 1 / std::sqrt(squares / case_.inputs + kEpsilon);

  std::vector<Expected> input;
  for (int i = 0; i < case_.inputs; ++i) {
    const double value = case_.norm ? values[i] * scale * gains_[i] : values[i];
    const double doubt = case_.norm ? kFunctionError * std::abs(value) : 0;
    input.push_back(
        {rounded(value, case_.weights), rounded(value + doubt, case_.weights) - rounded(value - doubt, case_.weights)});
  }
  return input;
}

Expected GemmTrial::product(const std::vector<Expected>& input, int weight_row) const {
  Expected sum{case_.bias ? bias_[weight_row] : 0, 0};
  for (std::size_t i = 0; i < input.size(); ++i) {
    const double weight = weights_[weight_row * input.size() + i];
    sum.value += weight * input[i].value;
    sum.tolerance += std::abs(weight) * (input[i].tolerance + kSumError * std::abs(input[i].value));
  }
  sum.tolerance += kSumError * std::abs(sum.value);
  return sum;
}

std::vector<Expected> GemmTrial::expected(int live_rows) const {
  constexpr double kSmallestFp16 = 0x1p-24;
  std::vector<Expected> output;
  for (int row = 0; row < case_.rows; ++row) {
    const std::vector<Expected> input = rounded_input(row);
    for (int column = 0; column < case_.outputs; ++column) {
      const double residual = case_.residual ? residual_[output.size()] : 0;
      if (row >= live_rows) {
        output.push_back(case_.in_place ? Expected{residual, 0} : Expected{});
        continue;
      }
      Expected result = product(input, column);
      if (case_.gated) result = swiglu(result, product(input, case_.outputs + column));
      result.value += residual;
      result.tolerance += roundoff(case_.output) * (std::abs(result.value) + result.tolerance) + kSmallestFp16;
      output.push_back(result);
    }
  }
  return output;
}

std::string GemmTrial::name() const {
  return fmt::format("{} rows, {} inputs, {} outputs", case_.rows, case_.inputs, case_.outputs);
}

}  // namespace everkernel::test
