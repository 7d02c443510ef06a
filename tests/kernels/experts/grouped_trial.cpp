#include "tests/kernels/experts/grouped_trial.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/built_in.hpp"
#include "kernels/gemm/layout.hpp"
#include "tests/support/compressed.hpp"

namespace everkernel::test {
namespace {

constexpr float kTrialEpsilon = 0.05F;
// What fp32 may lose, relative to the sum of the terms' sizes.
constexpr double kTrialSumError = 4e-6;

Values unpacked_weights(const PackedMatrix& matrix, const std::vector<std::uint8_t>& bytes) {
  const detail::PackedLayout layout = detail::layout_of(matrix);
  Values weights;
  detail::with_type(matrix.type, [&]<class T>(T) {
    for (int i = 0; i < matrix.rows * matrix.columns; ++i) {
      weights.push_back(detail::weight_at<T>(layout, bytes.data(), i / matrix.columns, i % matrix.columns));
    }
  });
  return weights;
}

std::vector<std::int32_t> random_choices(std::mt19937& engine, int pairs, int experts) {
  std::vector<std::int32_t> chosen(pairs);
  for (std::int32_t& expert : chosen) expert = engine() % 3 == 0 ? 0 : static_cast<int>(engine() % (experts - 1));
  for (int pair = 2; pair < pairs; pair += 7) chosen[pair] = pair % 2 == 0 ? -3 : experts;
  return chosen;
}

std::size_t temporary_floats(const GroupedCase& given, int columns, int outputs) {
  const std::size_t wide = gathered_row_bytes(given.choices, columns) / 4 + (given.mixes ? given.choices * outputs : 0);
  return given.rows * ((given.norm ? columns / 2 : 0) + (given.rows > kMostHandedRows ? wide : 0));
}

}  // namespace

// It is packed on the CPU, which gives the same bits and spares the GPU a compile.
TrialStack::TrialStack(Runtime runtime, const StackCase& given) : case_(given) {
  Runtime packer({.device = Device::cpu, .sms = 1});
  std::mt19937 engine(given.inputs + given.outputs);
  const int rows = given.outputs * (given.gated ? 2 : 1);
  const PackedMatrix shape{{}, rows, given.inputs, given.type, given.gated, given.quantization, given.group};
  const std::size_t step = 2 * packed_bytes(shape);
  memory_ = runtime.upload(std::vector<std::uint8_t>(step * given.experts, 0xFF));
  for (int expert = 0; expert < given.experts; ++expert) {
    Values values = random_values(engine, rows * given.inputs, 3 / std::sqrt(given.inputs), given.type);
    if (given.compressed) plant_outliers(engine, values, given.inputs);
    const Guarded source(packer, values, given.type);
    OwnedMatrix owned = pack(packer, shape, source.input(), Compression::off);
    weights_.push_back(unpacked_weights(owned.matrix, packer.download(owned.matrix.data.as<std::uint8_t>())));
    if (given.compressed) owned = force_compression(packer, owned.matrix);
    PackedMatrix& matrix = matrices.emplace_back(owned.matrix);
    matrix.data = memory_.slice(step * expert, matrix.data.bytes());
    // The last one, which nobody chooses, stays NaN.
    if (expert + 1 < given.experts) runtime.upload(matrix.data, packer.download(owned.matrix.data.as<std::uint8_t>()));
  }
}

Expected TrialStack::product(int expert, int output, const double* input, double error, const double* bias) const {
  const auto sum = [&](int row) {
    Expected total{bias != nullptr ? bias[row] : 0, kTrialSumError};
    for (int column = 0; column < case_.inputs; ++column) {
      const double term = weights_[expert][row * case_.inputs + column] * input[column];
      total.value += term;
      total.tolerance += std::abs(term) * (kTrialSumError + error);
    }
    return total;
  };
  Expected first = sum(output);
  if (!case_.gated) return first;
  Expected up = sum(case_.outputs + output);
  const double limit = case_.swiglu_limit;
  if (limit != 0) {
    first.value = std::min(first.value, limit);
    up.value = std::clamp(up.value, -limit, limit) + 1;
  }
  const double silu = first.value / (1 + std::exp(-(limit != 0 ? 1.702 : 1) * first.value));
  const double silu_error = 1.1 * first.tolerance + 2e-5 * std::abs(silu);
  return {silu * up.value, silu_error * (std::abs(up.value) + up.tolerance) + std::abs(silu) * up.tolerance};
}

GroupedTrial::GroupedTrial(Runtime runtime, const TrialStack& stack, const GroupedCase& given)
    : stack_(stack),
      matrix_(stack.matrices.front()),
      case_(given),
      experts_(static_cast<int>(stack.matrices.size())),
      outputs_(matrix_.rows / (matrix_.gated ? 2 : 1)),
      engine_(given.rows + given.choices),
      chosen_(random_choices(engine_, given.rows * given.choices, experts_)),
      input_(random_values(engine_, given.rows * (given.input_per_choice ? given.choices : 1) * matrix_.columns, 2,
                           matrix_.type)),
      gains_(random_values(engine_, given.norm ? matrix_.columns : 0, 2)),
      bias_(random_values(engine_, given.bias ? experts_ * matrix_.rows : 0, 1)),
      gates_(random_values(engine_, given.mixes ? chosen_.size() : 0, 1)),
      residual_(random_values(engine_, given.mixes ? given.rows * outputs_ : 0, 1)),
      input_buffer_(runtime, input_, given.norm ? DataType::fp32 : matrix_.type),
      gains_buffer_(runtime, gains_),
      bias_buffer_(runtime, bias_),
      gates_buffer_(runtime, gates_),
      residual_buffer_(runtime, residual_),
      output_buffer_(runtime, (given.mixes ? given.rows : chosen_.size()) * outputs_,
                     given.rounds_output ? matrix_.type : DataType::fp32),
      groups_(runtime, given.rows * grouping_row_bytes(given.choices) / sizeof(float)),
      temporary_(runtime, temporary_floats(given, matrix_.columns, outputs_)),
      chosen_buffer_(runtime.upload(chosen_)),
      live_buffer_(runtime.upload(std::vector{given.live_rows})) {}

GroupedGemm GroupedTrial::description() const {
  return {.weights = stack_.matrices,
          .grouping = {case_.rows, case_.choices, experts_, groups_.bytes(), live_buffer_},
          .input = input_buffer_.input(),
          .input_per_choice = case_.input_per_choice,
          .output = output_buffer_.output(),
          .norm = gains_buffer_.floats(),
          .norm_epsilon = kTrialEpsilon,
          .bias = bias_buffer_.floats(),
          .swiglu_limit = stack_.swiglu_limit(),
          .gates = gates_buffer_.floats(),
          .residual = residual_buffer_.floats(),
          .temporary = temporary_.bytes()};
}

std::vector<Task> GroupedTrial::tasks() const {
  std::vector<Task> all = grouped_gemm(description());
  all.insert(all.begin(), group_choices(description().grouping, chosen_buffer_));
  return all;
}

Values GroupedTrial::output() {
  groups_.read();
  temporary_.read();
  return output_buffer_.read();
}

Expected GroupedTrial::product(int pair, int output) const {
  const auto first = input_.begin() + (case_.input_per_choice ? pair : pair / case_.choices) * matrix_.columns;
  Values input(first, first + matrix_.columns);
  // The input is rounded after a norm, and in the wide product so are quantised weights.
  const bool rounds_weights = matrix_.quantization != Quantization::none && case_.rows > kMostHandedRows;
  const double error = roundoff(matrix_.type) * ((case_.norm ? 1 : 0) + (rounds_weights ? 2 : 0));
  if (case_.norm) {
    const double square = std::inner_product(input.begin(), input.end(), input.begin(), 0.0) / matrix_.columns;
    for (int i = 0; i < matrix_.columns; ++i) input[i] *= gains_[i] / std::sqrt(square + kTrialEpsilon);
  }
  const int expert = chosen_[pair];
  return stack_.product(expert, output, input.data(), error, case_.bias ? &bias_[expert * matrix_.rows] : nullptr);
}

std::vector<Expected> GroupedTrial::expected() const {
  std::vector<Expected> all((case_.mixes ? case_.rows : chosen_.size()) * outputs_);
  for (int i = 0; case_.mixes && i < case_.live_rows * outputs_; ++i) all[i] = {residual_[i], kTrialSumError};
  for (int pair = 0; pair < case_.live_rows * case_.choices; ++pair) {
    if (chosen_[pair] < 0 || chosen_[pair] >= experts_) continue;
    for (int output = 0; output < outputs_; ++output) {
      Expected term = product(pair, output);
      if (case_.rounds_output)
        term.tolerance += roundoff(matrix_.type) * (std::abs(term.value) + term.tolerance) + 1e-7;
      Expected& to = all[(case_.mixes ? pair / case_.choices : pair) * outputs_ + output];
      to = case_.mixes ? Expected{to.value + gates_[pair] * term.value, to.tolerance + term.tolerance} : term;
    }
  }
  return all;
}

}  // namespace everkernel::test
