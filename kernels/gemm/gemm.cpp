#include <everkernel/gemm.hpp>

#include <algorithm>

#include "kernels/built_in.hpp"
#include "kernels/gemm/gemm_cpu.hpp"
#include "kernels/gemm/layout.hpp"

namespace everkernel {
namespace detail {
namespace {

/// The same arguments with the weights held another way.
template <class To, class From>
GemmArguments<To> with_weights(To weights, const GemmArguments<From>& from) {
  return {weights,     from.input, from.norm,    from.bias,   from.residual,     from.live_rows,
          from.output, from.rows,  from.outputs, from.strips, from.norm_epsilon, from.activation};
}

template <class Weights>
Task make_task(const Gemm& gemm, const GemmArguments<Span<const void>>& arguments) {
  using Arguments = GemmArguments<Weights>;
  const PackedMatrix& matrix = gemm.weights;
  const GemmTypes types{matrix.type, gemm.input.type, gemm.output.type, layout_of(matrix)};
  // Rows are the 8 columns of mma's B operand.
  const int max_rows = gemm.rows == 1 ? 1 : ceil_div(gemm.rows, 8) * 8;
  const auto type = built_in<Arguments>(
      "kernels/gemm/gemm.cuh",
      {.name = "StreamingGemm",
       .scope = Scope::streaming,
       .parameters = {gemm.constant_weights ? "everkernel::Constant<void>" : "everkernel::Streamed<void>",
                      parameter(types.weights), parameter(types.input), parameter(types.output), parameter(max_rows),
                      parameter(matrix.columns), parameter(!gemm.norm.empty()), parameter(!gemm.bias.empty()),
                      parameter(matrix.gated), parameter(!gemm.residual.empty()),
                      parameter(static_cast<int>(matrix.quantization)), parameter(types.layout.group)},
       .tiles = [](const Arguments& given, int sms) { return std::min(given.strips, sms); },
       .cpu = [types](
                  const Arguments& given,
                  Tile tile) { gemm_on_cpu(types, with_weights<const void*>(given.weights.data(), given), tile); }});
  return type(with_weights<Weights>(arguments.weights, arguments));
}

}  // namespace
}  // namespace detail

Task gemm(const Gemm& description) {
  using detail::exactly;
  const PackedMatrix& matrix = description.weights;
  const detail::PackedLayout layout = detail::layout_of(matrix);
  detail::require_range("Gemm::rows", description.rows, 1, kMaxRows);
  if (!(description.norm_epsilon >= 0)) throw InvalidArgument("Gemm::norm_epsilon must be 0 or more.");

  const std::size_t rows = description.rows;
  const int outputs = matrix.gated ? matrix.rows / 2 : matrix.rows;
  const auto optional = [](const char* what, auto span, std::size_t size, std::size_t alignment) {
    return span.empty() ? span : exactly(what, span, size, alignment);
  };
  const auto& [input, input_type] = description.input;
  const auto& [output, output_type] = description.output;
  const detail::GemmArguments<Span<const void>> arguments{
      .weights = matrix.data.slice(0, layout.bytes()),
      .input = exactly("Gemm::input", input, rows * matrix.columns * size_of(input_type), 4 * size_of(input_type)),
      .norm = optional("Gemm::norm", description.norm, matrix.columns, 16),
      .bias = optional("Gemm::bias", description.bias, matrix.rows, 4),
      .residual = optional("Gemm::residual", description.residual, rows * outputs, 4),
      .live_rows = description.live_rows.slice(0, 1),
      .output = exactly("Gemm::output", output, rows * outputs * size_of(output_type), size_of(output_type)),
      .rows = description.rows,
      .outputs = outputs,
      .strips = layout.strips(),
      .norm_epsilon = description.norm_epsilon,
      .activation = description.activation.value_or(matrix.gated ? Activation::silu : Activation::none)};

  const Span<const void> written(arguments.output.data(), arguments.output.bytes());
  detail::require_apart("Gemm::input", {arguments.input.data(), arguments.input.bytes()}, "Gemm::output", written);
  if (output_type != DataType::fp32 || arguments.residual.data() != written.data()) {
    detail::require_apart("Gemm::residual", description.residual.slice(0, rows * outputs), "Gemm::output", written);
  }
  return description.constant_weights ? detail::make_task<Constant<void>>(description, arguments)
                                      : detail::make_task<Streamed<void>>(description, arguments);
}

std::vector<Task> gemm_tasks(const Gemm& description) {
  const PackedMatrix& matrix = description.weights;
  const std::size_t outputs = matrix.gated ? matrix.rows / 2 : matrix.rows;
  std::vector<Task> tasks;
  for (std::size_t first = 0; tasks.empty() || static_cast<int>(first) < description.rows; first += kMaxRows) {
    Gemm part = description;
    part.rows = std::min(kMaxRows, description.rows - static_cast<int>(first));
    part.input.data = part.input.data.slice(first * matrix.columns * size_of(part.input.type));
    part.output.data = part.output.data.slice(first * outputs * size_of(part.output.type));
    part.residual = part.residual.slice(first * outputs);
    if (description.rows > kMaxRows) part.live_rows = {};
    tasks.push_back(gemm(part));
  }
  return tasks;
}

std::size_t gemm_scratch_bytes(int /*rows*/, int /*columns*/) { return 256; }

}  // namespace everkernel
