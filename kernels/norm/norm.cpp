#include "kernels/norm/norm.hpp"

#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/built_in.hpp"
#include "kernels/norm/norm_arguments.hpp"

namespace everkernel::detail {
namespace {

constexpr int kMaxNormRows = 1 << 24;
constexpr int kMaxNormColumns = 1 << 24;
// With fewer rows, too few SMs would have any.
constexpr int kRowsWorthAWarpEach = 512;

void normalise(const NormArguments& arguments, std::vector<float>& values) {
  const auto count = static_cast<double>(values.size());
  const bool centre = !arguments.bias.empty();
  double sum = 0, squares = 0;
  for (const float value : values) sum += value;
  const double mean = centre ? sum / count : 0;
  for (const float value : values) squares += (value - mean) * (value - mean);
  const double scale = 1 / std::sqrt(squares / count + arguments.epsilon);
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = static_cast<float>((values[i] - mean) * scale * arguments.gains[i]) + (centre ? arguments.bias[i] : 0);
  }
}

struct NormOnCpu {
  DataType input_type;
  DataType output_type;
  bool add;

  void operator()(const NormArguments& arguments, Tile tile) const {
    std::vector<float> values(arguments.columns);
    const int first = static_cast<int>(tile.index) * arguments.rows_per_tile;
    for (int row = first; row < first + arguments.rows_per_tile && arguments.is_live(row); ++row) {
      with_type(input_type, [&]<class Input>(Input) {
        const Input* input = arguments.input.as<const Input>() + arguments.source_of(row) * values.size();
        for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(input[i]);
      });
      if (!arguments.gains.empty()) normalise(arguments, values);
      with_type(output_type, [&]<class Output>(Output) {
        Output* output = arguments.output.as<Output>() + row * values.size();
        for (std::size_t i = 0; i < values.size(); ++i) {
          const float value = values[arguments.order.empty() ? i : arguments.order[i]];
          output[i] = Output(add ? value + static_cast<float>(output[i]) : value);
        }
      });
    }
  }
};

NormArguments arguments_of(const Norm& norm) {
  require_range("Norm::rows", norm.rows, 1, kMaxNormRows);
  require_range("Norm::columns", norm.columns, 1, kMaxNormColumns);
  if (norm.add && !norm.order.empty()) throw InvalidArgument("Norm::add and Norm::order exclude each other.");
  if (norm.gains.empty() && !norm.bias.empty()) throw InvalidArgument("Norm::bias needs Norm::gains.");

  const std::size_t columns = norm.columns, input_size = size_of(norm.input.type);
  const std::size_t output_size = size_of(norm.output.type);
  const std::size_t input_rows =
      norm.picked_rows.empty()
          ? norm.rows
          : std::clamp<std::size_t>(norm.input.data.bytes() / input_size / columns, 1, kMaxNormRows);
  const auto input = exactly("Norm::input", norm.input.data, input_rows * columns * input_size, input_size);
  const auto output = exactly("Norm::output", norm.output.data, norm.rows * columns * output_size, output_size);
  const bool in_place =
      input.data() == output.data() && input_size == output_size && norm.picked_rows.empty() && norm.order.empty();
  if (!in_place) require_apart("Norm::input", input, "Norm::output", output);

  const auto if_given = [](const char* what, auto span, std::size_t size) {
    return span.empty() ? span : exactly(what, span, size, 4);
  };
  return {.input = input,
          .gains = if_given("Norm::gains", norm.gains, columns),
          .bias = if_given("Norm::bias", norm.bias, columns),
          .picked_rows = if_given("Norm::picked_rows", norm.picked_rows, norm.rows),
          .order = if_given("Norm::order", norm.order, columns),
          .live_rows = norm.live_rows.slice(0, 1),
          .output = output,
          .rows = norm.rows,
          .input_rows = static_cast<int>(input_rows),
          .columns = norm.columns,
          .rows_per_tile = norm.rows < kRowsWorthAWarpEach || !norm.order.empty() ? 1 : kStreamingThreads / 32,
          .epsilon = norm.epsilon};
}

std::size_t count_tiles(const NormArguments& arguments, int /*sms*/) {
  return (arguments.rows + arguments.rows_per_tile - 1) / arguments.rows_per_tile;
}

}  // namespace

Task norm(const Norm& description) {
  const NormArguments arguments = arguments_of(description);
  const auto type = built_in<NormArguments>(
      "kernels/norm/norm.cuh",
      {.name = "NormRows",
       .scope = Scope::streaming,
       .parameters = {parameter(description.input.type), parameter(description.output.type),
                      parameter(!description.gains.empty()), parameter(!description.bias.empty()),
                      parameter(!description.order.empty()), parameter(description.add)},
       .tiles = count_tiles,
       .cpu = NormOnCpu{description.input.type, description.output.type, description.add}});
  return type(arguments);
}

}  // namespace everkernel::detail
