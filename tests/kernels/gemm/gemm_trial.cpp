#include "tests/kernels/gemm/gemm_trial.hpp"

#include <fmt/core.h>

#include <array>
#include <cmath>
#include <cstring>
#include <numbers>
#include <utility>

#include "kernels/built_in.hpp"
#include "kernels/gemm/layout.hpp"
#include "tests/support/compressed.hpp"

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

Values random_weights(std::mt19937& engine, const GemmCase& given, std::size_t rows) {
  Values values = random_values(engine, rows * given.inputs, 3 / std::sqrt(given.inputs), given.source);
  if (given.outliers) plant_outliers(engine, values, given.inputs);
  return values;
}

Expected activated(Activation kind, Expected given) {
  if (kind == Activation::none) return given;
  constexpr double kSteepest = 1.13;
  const double x = given.value;
  const double value = kind == Activation::silu
                           ? x / (1 + std::exp(-x))
                           : x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
  const double steepest = kind == Activation::silu ? 1.1 : kSteepest;
  return {value, steepest * given.tolerance + kFunctionError * std::abs(value)};
}

Expected times(Expected a, Expected b) {
  return {a.value * b.value, a.tolerance * (std::abs(b.value) + b.tolerance) + std::abs(a.value) * b.tolerance};
}

double e4m3(int code) {
  const int exponent = code >> 3 & 15, mantissa = code & 7;
  return (code & 128 ? -1 : 1) * (exponent == 0 ? std::ldexp(mantissa, -9) : std::ldexp(8 + mantissa, exponent - 10));
}

}  // namespace

GemmTrial::GemmTrial(const Runtime& runtime, const GemmCase& given)
    : case_(given),
      weight_rows_(given.gated ? 2 * given.outputs : given.outputs),
      engine_(given.rows + given.inputs + given.outputs),
      weights_(random_weights(engine_, given, weight_rows_)),
      input_(random_rows(engine_, given)),
      gains_(random_values(engine_, given.norm ? given.inputs : 0, 2)),
      bias_(random_values(engine_, given.bias ? weight_rows_ : 0, 1)),
      residual_(random_values(engine_, given.residual ? given.rows * given.outputs : 0, 1)),
      source_buffer_(runtime, weights_, given.source),
      packed_buffer_(runtime, packed_bytes(matrix({})) / 2, given.weights, 16),
      input_buffer_(runtime, input_, given.input),
      gains_buffer_(runtime, gains_),
      bias_buffer_(runtime, bias_),
      residual_buffer_(runtime, residual_),
      output_buffer_(runtime, given.rows * given.outputs, given.output),
      scratch_(Runtime(runtime).allocate<std::byte>(given.scratch ? gemm_scratch_bytes(given.rows, given.inputs) : 0)),
      wide_(given.rows > kMaxRows) {
  for (double& weight : weights_) weight = rounded(weight, given.weights);
  if (given.quantization != Quantization::none) quantise(runtime);
  reset();
}

PackedMatrix GemmTrial::matrix(Span<void> data) const {
  return {data, weight_rows_, case_.inputs, case_.weights, case_.gated, case_.quantization, case_.group};
}

// Draws every code, zero and scale, and writes them where the layout says.
void GemmTrial::quantise(Runtime runtime) {
  const detail::PackedLayout layout = detail::layout_of(description().weights);
  const bool fp8 = layout.quantization == Quantization::fp8;
  using detail::Fp8Format, detail::Int4Format;
  std::vector<std::uint8_t> bytes(layout.bytes());
  const auto draw_e2m1 = [&]<class Format>(Format, int row, int first, int count, double scale) {
    constexpr std::array kSizes{0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};
    for (int column = first; column < std::min(first + count, case_.inputs); ++column) {
      const int code = static_cast<int>(engine_() % 16);
      const std::size_t index = layout.index<Format>(row, column);
      bytes[index / 2] |= code << index % 2 * 4;
      weights_[std::size_t{1} * row * case_.inputs + column] = kSizes[code % 8] * (code < 8 ? scale : -scale);
    }
  };
  const auto draw_mxfp4 = [&](int row, int first) {
    const int exponent = -5 - static_cast<int>(engine_() % 4);
    bytes[layout.scale_offset<detail::Mxfp4Format>(row, first)] = 127 + exponent;
    draw_e2m1(detail::Mxfp4Format{}, row, first, layout.group, std::ldexp(1, exponent));
  };
  const auto draw_nvfp4 = [&](int row, int first) {
    const auto scale = static_cast<float>((1 + engine_() % 64 / 33.0) / std::sqrt(case_.inputs) / 512);
    std::memcpy(&bytes[layout.scale_offset<detail::Nvfp4Format>(row, first)], &scale, sizeof scale);
    for (int block = 0; block < 8; ++block) {
      const int code = bytes[layout.zero_offset<detail::Nvfp4Format>(row, first) + block] = engine_() % 127;
      draw_e2m1(detail::Nvfp4Format{}, row, first + 16 * block, 16, e4m3(code) * scale);
    }
  };
  for (int row = 0; row < weight_rows_; ++row) {
    for (int first = 0; first < case_.inputs; first += layout.group) {
      if (layout.quantization == Quantization::mxfp4 || layout.quantization == Quantization::nvfp4) {
        layout.quantization == Quantization::mxfp4 ? draw_mxfp4(row, first) : draw_nvfp4(row, first);
        continue;
      }
      const double size = (1 + engine_() % 64 / 32.0) / std::sqrt(case_.inputs) / (fp8 ? 128 : 6);
      const auto scale = static_cast<float>(rounded(size, fp8 ? DataType::fp32 : case_.weights));
      detail::with_type(fp8 ? DataType::fp32 : case_.weights, [&]<class T>(T) {
        const T stored(scale);
        const std::size_t at =
            fp8 ? layout.scale_offset<Fp8Format>(row, first) : layout.scale_offset<Int4Format>(row, first);
        std::memcpy(&bytes[at], &stored, sizeof(T));
      });
      const int zero = fp8 ? 0 : bytes[layout.zero_offset<Int4Format>(row, first)] = engine_() % 17;
      for (int column = first; column < std::min(first + layout.group, case_.inputs); ++column) {
        const int code = static_cast<int>(fp8 ? engine_() % 127 + engine_() % 2 * 128 : engine_() % 16);
        const std::size_t index = fp8 ? layout.index<Fp8Format>(row, column) : layout.index<Int4Format>(row, column);
        bytes[fp8 ? index : index / 2] |= fp8 ? code : code << index % 2 * 4;
        weights_[std::size_t{1} * row * case_.inputs + column] = (fp8 ? e4m3(code) : code - zero) * double{scale};
      }
    }
  }
  runtime.upload(packed_buffer_.bytes(), bytes);
}

std::vector<Task> GemmTrial::packing() const {
  if (case_.quantization != Quantization::none) return {};
  const PackedMatrix matrix = description().weights;
  const int split = weight_rows_ / 3;
  const std::size_t split_bytes = size_of(case_.source) * split * case_.inputs;
  return {pack(matrix, {source_buffer_.bytes().slice(split_bytes), case_.source}, split),
          pack(matrix, {source_buffer_.bytes().slice(0, split_bytes), case_.source})};
}

Gemm GemmTrial::description() const {
  return {.weights = matrix(packed_buffer_.bytes()),
          .rows = case_.rows,
          .input = input_buffer_.input(),
          .output = output_buffer_.output(),
          .norm = gains_buffer_.floats(),
          .norm_epsilon = kEpsilon,
          .bias = bias_buffer_.floats(),
          .residual = (case_.in_place ? output_buffer_ : residual_buffer_).floats(),
          .constant_weights = case_.constant_weights,
          .activation = case_.activation,
          .scratch = scratch_};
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

  // The GEMM rounds to bf16 before it scales.
  const double late = case_.norm && case_.weights == DataType::bf16 ? scale : 1;

  std::vector<Expected> input;
  for (int i = 0; i < case_.inputs; ++i) {
    const double value = case_.norm ? values[i] * (scale / late) * gains_[i] : values[i];
    const double doubt = case_.norm ? kFunctionError * std::abs(value) : 0;
    input.push_back({late * rounded(value, case_.weights),
                     late * (rounded(value + doubt, case_.weights) - rounded(value - doubt, case_.weights))});
  }
  return input;
}

Expected GemmTrial::product(const std::vector<Expected>& input, int weight_row) const {
  Expected sum{case_.bias ? bias_[weight_row] : 0, 0};
  // The wide GEMM rounds a quantised weight, and FP8's scale before that. These errors are independent, or common to
  // 128 columns, so each group's bound is that of its sum plus six standard deviations.
  const double unpacking = wide_ && case_.quantization != Quantization::none ? roundoff(case_.weights) : 0;
  double group_sum = 0, squares = 0;
  for (std::size_t i = 0; i < input.size(); ++i) {
    const double weight = weights_[weight_row * input.size() + i];
    sum.value += weight * input[i].value;
    sum.tolerance += std::abs(weight) * (input[i].tolerance + kSumError * std::abs(input[i].value));
    if (unpacking == 0) continue;
    group_sum += weight * input[i].value;
    squares += std::pow(weight * input[i].value, 2);
    if (i % 128 == 127 || i + 1 == input.size()) sum.tolerance += unpacking * std::abs(std::exchange(group_sum, 0));
  }
  sum.tolerance += kSumError * std::abs(sum.value) + 6 * unpacking * std::sqrt(squares / 3);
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
      const Activation kind = case_.activation.value_or(case_.gated ? Activation::silu : Activation::none);
      Expected result = activated(kind, product(input, column));
      if (case_.gated) result = times(result, product(input, case_.outputs + column));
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
