// Checks a GroupedGemm, and turns it into tasks.
#include <fmt/core.h>

#include <cstdint>
#include <limits>
#include <string>
#include <tuple>
#include <type_traits>
#include <vector>

#include "kernels/built_in.hpp"
#include "kernels/experts/cpu.hpp"
#include "kernels/experts/grouping.hpp"
#include "kernels/gemm/layout.hpp"
#include "kernels/gemm/links.hpp"
#include "kernels/gemm/types.hpp"

namespace everkernel {
namespace detail {
namespace {

struct ExpertStack {
  Span<const void> all;
  std::size_t expert_bytes;
};

ExpertStack checked_stack(const std::vector<PackedMatrix>& weights, int experts) {
  if (std::ssize(weights) != experts) {
    throw InvalidArgument(
        fmt::format("GroupedGemm::weights has {} matrices, but Grouping::experts is {}.", weights.size(), experts));
  }
  const auto kind = [](const PackedMatrix& of) {
    return std::tuple(of.rows, of.columns, of.type, of.gated, of.quantization, of.group, of.storage);
  };
  const auto address = [&](int expert) { return reinterpret_cast<std::uintptr_t>(weights[expert].data.data()); };
  const std::size_t step = experts > 1 ? address(1) - address(0) : 0;
  for (int expert = 0; expert < experts; ++expert) {
    layout_of(weights[expert]);
    require_rule(kind(weights[expert]) == kind(weights.front()),
                 "GroupedGemm::weights must all have one shape and format.");
    require_rule(address(expert) >= address(0) && address(expert) - address(0) == step * expert,
                 "GroupedGemm::weights must lie evenly spaced, in their order.");
  }
  // A compressed matrix is shorter than a plain one, with all of its records.
  const std::size_t last = weights.back().data.slice(0, packed_bytes(weights.back())).bytes();
  return {{weights.front().data.data(), step * (experts - 1) + last}, step};
}

void check_options(const GroupedGemm& gemm, const ChoiceShape& shape) {
  const PackedMatrix& matrix = gemm.weights.front();
  const bool rounds = gemm.input.type == DataType::fp32;
  require_rule(outputs_of(matrix) % 8 == 0, "GroupedGemm::weights must have a multiple of 8 outputs.");
  require_range("Grouping::rows", shape.rows, 1, std::numeric_limits<int>::max() / (matrix.rows + kBlockSide));
  require_rule(rounds ? !gemm.input_per_choice : gemm.input.type == matrix.type,
               "GroupedGemm::input must have the weights' type, or be one row of fp32 for all choices.");
  require_rule(rounds || gemm.norm.empty(), "GroupedGemm::norm needs an input of fp32.");
  require_rule(gemm.norm_epsilon >= 0, "GroupedGemm::norm_epsilon must be 0 or more.");
  require_range("GroupedGemm::activation", static_cast<int>(gemm.activation.value_or(Activation::none)), 0,
                static_cast<int>(Activation::gelu_tanh));
  const bool is_swiglu = matrix.gated && gemm.activation.value_or(Activation::silu) == Activation::silu;
  require_rule(gemm.swiglu_limit == 0 || (gemm.swiglu_limit > 0 && is_swiglu),
               "GroupedGemm::swiglu_limit must be 0, or above 0 for gated weights and SiLU.");
  require_rule(gemm.output.type == DataType::fp32 || (gemm.output.type == matrix.type && gemm.gates.empty()),
               "GroupedGemm::output must be fp32, or without gates have the weights' type.");
  require_rule(gemm.gates.empty() || !matrix.gated, "GroupedGemm::gates are not for gated weights.");
  require_rule(!gemm.gates.empty() || gemm.residual.empty(), "GroupedGemm::residual needs gates.");
  if ((gemm.polls_input || gemm.hands_off) && shape.rows > kMostHandedRows) {
    throw InvalidArgument(fmt::format("A GroupedGemm can poll and hand off only for up to {} rows.", kMostHandedRows));
  }
}

/// The same, with each span cut to the size that is used.
GroupedGemm cut_to_size(GroupedGemm gemm, const ChoiceShape& shape) {
  const PackedMatrix& matrix = gemm.weights.front();
  const std::size_t rows = shape.rows;
  const std::size_t pairs = shape.pairs();
  const std::size_t outputs = outputs_of(matrix);
  const bool mixes = !gemm.gates.empty();
  const auto optional = [](const char* what, Span<const float> span, std::size_t size, std::size_t alignment) {
    return span.empty() ? span : exactly(what, span, size, alignment);
  };
  auto& [input, input_type] = gemm.input;
  auto& [output, output_type] = gemm.output;
  input = exactly("GroupedGemm::input", input,
                  (gemm.input_per_choice ? pairs : rows) * matrix.columns * size_of(input_type), 16);
  output = exactly("GroupedGemm::output", output, (mixes ? rows : pairs) * outputs * size_of(output_type), 16);
  gemm.norm = optional("GroupedGemm::norm", gemm.norm, matrix.columns, 16);
  gemm.bias = optional("GroupedGemm::bias", gemm.bias, std::size_t{1} * shape.experts * matrix.rows, 4);
  gemm.gates = optional("GroupedGemm::gates", gemm.gates, pairs, 4);
  if (!gemm.residual.empty())
    gemm.residual = exactly_handed("GroupedGemm::residual", gemm.residual, shape.rows, outputs, 16);
  const std::size_t rounded = input_type == DataType::fp32 ? input.bytes() / 2 : 0;
  const std::size_t terms = mixes && rows > kNarrowRows ? sizeof(float) * pairs * outputs : 0;
  const std::size_t gathered = rows > kNarrowRows ? rows * gathered_row_bytes(shape.choices, matrix.columns) : 0;
  gemm.temporary = exactly("GroupedGemm::temporary", gemm.temporary, rounded + gathered + terms, 16);

  const Span<const void> residual(gemm.residual.data(), gemm.residual.bytes());
  require_apart("GroupedGemm::input", input, "GroupedGemm::output", output);
  if (residual.data() != output.data()) require_apart("GroupedGemm::residual", residual, "GroupedGemm::output", output);
  require_apart("GroupedGemm::temporary", gemm.temporary, "GroupedGemm::input", input);
  require_apart("GroupedGemm::temporary", gemm.temporary, "GroupedGemm::output", output);
  require_apart("GroupedGemm::temporary", gemm.temporary, "GroupedGemm::residual", residual);
  return gemm;
}

TaskType<RoundArguments> round_type(DataType type) {
  return built_in<RoundArguments>(
      "kernels/experts/round.cuh",
      {.name = "RoundRows",
       .scope = Scope::streaming,
       .parameters = {parameter(type)},
       .tiles = [](const RoundArguments& given, int sms) { return warp_row_tiles(given.rows, sms); },
       .cpu = [type](const RoundArguments& given, Tile tile) { round_on_cpu(type, given, tile); }});
}

TaskType<GatherArguments> gather_type() {
  return built_in<GatherArguments>("kernels/experts/gather.cuh",
                                   {.name = "GatherPairs", .scope = Scope::streaming, .cpu = gather_on_cpu});
}

template <class Arguments>
TaskType<Arguments> grouped_type(const PackedMatrix& matrix) {
  constexpr bool kIsNarrow = std::is_same_v<Arguments, NarrowGroupedArguments>;
  const GemmTypes types{matrix.type, matrix.type, layout_of(matrix), matrix.storage != Storage::plain};
  std::vector<std::string> parameters{format_parameter(types)};
  if (kIsNarrow) parameters.push_back(parameter(narrow_slots(types.layout.units(), types.layout.unit_columns())));
  const auto tiles = [](const Arguments& given, int sms) {
    return given.gates.empty() ? sms : smaller(sms, given.shape.strips);
  };
  return built_in<Arguments>(
      kIsNarrow ? "kernels/experts/narrow.cuh" : "kernels/experts/wide.cuh",
      {.name = kIsNarrow ? "NarrowGroupedGemm" : "WideGroupedGemm",
       .scope = Scope::streaming,
       .parameters = parameters,
       .tiles = tiles,
       .cpu = [types](const Arguments& given, Tile tile) { grouped_gemm_on_cpu(types, given, tile); }});
}

TaskType<MixArguments> mix_type() {
  return built_in<MixArguments>("kernels/experts/mix.cuh",
                                {.name = "MixProducts", .scope = Scope::streaming, .cpu = mix_on_cpu});
}

GroupedShape grouped_shape(const GroupedGemm& gemm) {
  const PackedMatrix& matrix = gemm.weights.front();
  const PackedLayout layout = layout_of(matrix);
  return {.rows = gemm.grouping.rows,
          .choices = gemm.grouping.choices,
          .strips = layout.strips(),
          .units = layout.units(),
          .columns = matrix.columns,
          .outputs = outputs_of(matrix),
          .swiglu_limit = gemm.swiglu_limit,
          .output_type = gemm.output.type,
          .activation = gemm.activation.value_or(matrix.gated ? Activation::silu : Activation::none),
          .gated = matrix.gated,
          .input_per_choice = gemm.input_per_choice,
          .hands_off = gemm.hands_off};
}

template <class Arguments>
Arguments product_arguments(const GroupedGemm& gemm, const CheckedGrouping& grouping, const ExpertStack& stack) {
  return {.weights = stack.all,
          .groups = grouping.words,
          .bias = gemm.bias,
          .live_rows = grouping.live_rows,
          .output = gemm.output.data,
          .expert_bytes = stack.expert_bytes,
          .shape = grouped_shape(gemm),
          .compressed = gemm.weights.front().storage == Storage::compressed};
}

/// The input has the weights' type, and the temporary memory is all theirs.
void add_wide_tasks(std::vector<Task>& tasks, const GroupedGemm& gemm, const CheckedGrouping& grouping,
                    const ExpertStack& stack) {
  const ChoiceShape& shape = grouping.shape;
  const PackedMatrix& matrix = gemm.weights.front();
  const PackedLayout layout = layout_of(matrix);
  const Span<void> gathered = gemm.temporary.slice(0, shape.rows * gathered_row_bytes(shape.choices, matrix.columns));
  const Span<void> terms = gemm.temporary.slice(gathered.bytes());
  tasks.push_back(gather_type()({gemm.input.data, grouping.words, gathered, shape, matrix.columns,
                                 layout.units() * layout.unit_columns(), gemm.input_per_choice}));
  auto product = product_arguments<WideGroupedArguments>(gemm, grouping, stack);
  product.input = gathered;
  if (!gemm.gates.empty()) product.output = terms;
  tasks.push_back(grouped_type<WideGroupedArguments>(matrix)(product));
  if (gemm.gates.empty()) return;
  tasks.push_back(mix_type()({.terms = terms.as<float>(),
                              .experts = Span(product.grouped().experts(), shape.pairs()),
                              .gates = gemm.gates,
                              .residual = Span(gemm.residual.data(), gemm.residual.bytes() / sizeof(float)),
                              .live_rows = grouping.live_rows,
                              .output = gemm.output.data.as<float>(),
                              .shape = shape,
                              .width = product.shape.outputs}));
}

std::vector<Task> grouped_tasks(const GroupedGemm& given) {
  const CheckedGrouping grouping(given.grouping);
  const ChoiceShape& shape = grouping.shape;
  const ExpertStack stack = checked_stack(given.weights, shape.experts);
  check_options(given, shape);
  GroupedGemm gemm = cut_to_size(given, shape);
  const PackedMatrix& matrix = gemm.weights.front();

  std::vector<Task> tasks;
  if (gemm.input.type == DataType::fp32) {
    const Span<void> rounded = gemm.temporary.slice(0, gemm.input.data.bytes() / 2);
    const Handed<float> input(gemm.input.data.as<const float>(), gemm.polls_input);
    tasks.push_back(round_type(matrix.type)(
        {input, gemm.norm, grouping.live_rows, rounded, shape.rows, matrix.columns, gemm.norm_epsilon}));
    gemm.temporary = gemm.temporary.slice(rounded.bytes());
    gemm.input = {rounded, matrix.type};
    gemm.polls_input = false;
  }
  if (shape.rows > kNarrowRows) {
    add_wide_tasks(tasks, gemm, grouping, stack);
    return tasks;
  }
  auto product = product_arguments<NarrowGroupedArguments>(gemm, grouping, stack);
  product.input = {gemm.input.data, gemm.polls_input};
  product.gates = gemm.gates;
  product.residual = gemm.residual;
  tasks.push_back(grouped_type<NarrowGroupedArguments>(matrix)(product));
  return tasks;
}

}  // namespace
}  // namespace detail

// The one more is for the pairs that fill the last block of 8. No format has wider units.
std::size_t gathered_row_bytes(int choices, int columns) {
  return std::size_t{2} * (choices + 1) * detail::round_up(columns, 128);
}

std::vector<Task> grouped_gemm(const GroupedGemm& description) { return detail::grouped_tasks(description); }

}  // namespace everkernel
