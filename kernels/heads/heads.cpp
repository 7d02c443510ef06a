#include "kernels/heads/heads.hpp"

#include <everkernel/tile.hpp>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/built_in.hpp"

namespace everkernel::detail {
namespace {

/// Whole heads that share a norm.
struct NormedHeads {
  const float* input;
  float* output;
  const float* gains;  // Null for no norm.
  int columns;
};

/// `part` is a HeadPart or a OneHead.
void prepare_on_cpu(const HeadSettings& settings, const NormedHeads& heads, const auto& part, int position) {
  const auto [input, output, gains, columns] = heads;
  if (part.is_value) {
    std::copy_n(input, columns, output);
    return;
  }
  const int periods = position / settings.growth_period;
  double factor = part.is_query ? 1 + settings.growth_rate * std::log1p(periods) : 1;
  if (gains != nullptr) {
    const double squares = std::inner_product(input, input + columns, input, 0.0);
    factor /= std::sqrt(squares / columns + settings.norm_epsilon);
  }
  for (int column = 0; column < columns; ++column) {
    const int source = source_column(column, settings.head_dim, settings.turning_pairs);
    float value = input[source] * static_cast<float>(factor);
    if (gains != nullptr) value *= gains[source];
    if (column_turns(column, settings.head_dim, settings.turning_pairs)) value *= settings.turning_gain;
    output[column] = value;
  }
}

void prepare_heads_on_cpu(const HeadArguments& arguments, Tile tile) {
  const auto [begin, end] = tile.share(HeadPart::kInRow * arguments.rows.size());
  for (std::size_t item = begin; item < end; ++item) {
    const HeadPart part(arguments.settings, item);
    const int position = arguments.rows[part.row].position;
    if (position < 0) continue;
    const float* gains = arguments.gains.empty() || part.is_value ? nullptr : &arguments.gains[part.first_column];
    prepare_on_cpu(arguments.settings, {&arguments.qkv[part.first], &arguments.output[part.first], gains, part.columns},
                   part, position);
  }
}

void prepare_each_head_on_cpu(const HeadArguments& arguments, bool gated, Tile tile) {
  const HeadSettings& settings = arguments.settings;
  const int size = settings.head_dim;
  const auto [begin, end] = tile.share(arguments.output.size() / size);
  for (std::size_t item = begin; item < end; ++item) {
    const OneHead head(settings, size, gated, item);
    const int position = arguments.rows[head.row].position;
    const float* gains = arguments.gains.empty() ? nullptr : &arguments.gains[head.is_query ? 0 : size];
    if (position < 0) continue;
    prepare_on_cpu(settings, {&arguments.qkv[head.source], &arguments.output[head.first], gains, size}, head, position);
  }
}

void norm_heads_on_cpu(const NormHeadsArguments& on, std::size_t size, Tile tile) {
  const auto [begin, end] = tile.share(on.output.size() / size);
  for (std::size_t item = begin; item < end; ++item) {
    const NormedHead head(on, item);
    if (on.rows[head.row].position < 0) continue;
    const float* input = &(head.is_copy ? on.earlier : on.projected)[head.source * size];
    const double mean_square = std::inner_product(input, input + size, input, 0.0) / static_cast<double>(size);
    const float factor = head.is_copy ? 1 : static_cast<float>(1 / std::sqrt(mean_square + on.norm_epsilon));
    for (std::size_t i = 0; i < size; ++i) {
      const float gain = head.has_gains ? on.gains[(head.head < on.heads ? 0 : size) + i] : 1;
      on.output[item * size + i] = input[i] * factor * gain;
    }
  }
}

template <class Number>
void gate_heads_on_cpu(const GateArguments& on, Tile tile) {
  const auto [begin, end] = tile.share(on.rows.size() * on.queries);
  for (std::size_t i = begin; i < end; ++i) {
    if (on.rows[i / on.queries].position < 0) continue;
    const float gate = on.qkv[on.gate_of(i / on.queries, i % on.queries)];
    on.output.as<Number>()[i] = Number(static_cast<float>(on.attended.as<const Number>()[i]) / (1 + std::exp(-gate)));
  }
}

}  // namespace

Task prepare_each_head(const HeadArguments& arguments, bool gated) {
  const auto tiles = [](const HeadArguments& given, int sms) {
    constexpr std::size_t kWarps = kStreamingThreads / 32;
    return std::min<std::size_t>(sms, (given.output.size() / given.settings.head_dim + kWarps - 1) / kWarps);
  };
  const HeadSettings& settings = arguments.settings;
  return built_in<HeadArguments>("kernels/heads/each_head.cuh",
                                 {.name = "PrepareEachHead",
                                  .scope = Scope::streaming,
                                  .parameters = {parameter(settings.head_dim), parameter(settings.turning_pairs),
                                                 parameter(!arguments.gains.empty()), parameter(gated)},
                                  .tiles = tiles,
                                  .cpu = [gated](const HeadArguments& given, Tile tile) {
                                    prepare_each_head_on_cpu(given, gated, tile);
                                  }})(arguments);
}

Task norm_heads(int head_dim, const NormHeadsArguments& arguments) {
  const auto tiles = [head_dim](const NormHeadsArguments& given, int sms) {
    constexpr std::size_t kWarps = kStreamingThreads / 32;
    return std::min<std::size_t>(sms, (given.output.size() / head_dim + kWarps - 1) / kWarps);
  };
  const auto cpu = [head_dim](const NormHeadsArguments& given, Tile tile) { norm_heads_on_cpu(given, head_dim, tile); };
  return built_in<NormHeadsArguments>("kernels/heads/norm_heads.cuh", {.name = "NormHeads",
                                                                       .scope = Scope::streaming,
                                                                       .parameters = {parameter(head_dim)},
                                                                       .tiles = tiles,
                                                                       .cpu = cpu})(arguments);
}

Task gate_heads(DataType type, const GateArguments& arguments) {
  const auto tiles = [](const GateArguments& given, int sms) {
    return std::min<std::size_t>(sms,
                                 (given.rows.size() * given.queries / 2 + kStreamingThreads - 1) / kStreamingThreads);
  };
  return built_in<GateArguments>(
      "kernels/heads/gate.cuh",
      {.name = "GateHeads",
       .scope = Scope::streaming,
       .parameters = {parameter(type)},
       .tiles = tiles,
       .cpu = type == DataType::bf16 ? gate_heads_on_cpu<Bf16> : gate_heads_on_cpu<Fp16>})(arguments);
}

Task prepare_heads(const HeadArguments& arguments) {
  const auto tiles = [](const HeadArguments& given, int sms) {
    return std::min<std::size_t>(sms, HeadPart::kInRow * given.rows.size());
  };
  const HeadSettings& settings = arguments.settings;
  return built_in<HeadArguments>("kernels/heads/heads.cuh",
                                 {.name = "PrepareHeads",
                                  .scope = Scope::streaming,
                                  .parameters = {parameter(settings.head_dim), parameter(settings.turning_pairs),
                                                 parameter(!arguments.gains.empty())},
                                  .tiles = tiles,
                                  .cpu = prepare_heads_on_cpu})(arguments);
}

}  // namespace everkernel::detail
