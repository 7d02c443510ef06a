#include "kernels/experts/cpu.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include "kernels/built_in.hpp"

namespace everkernel::detail {
namespace {

std::vector<float> router_scores(RouterScore kind, std::span<const float> logits) {
  std::vector<float> scores(logits.size());
  if (kind == RouterScore::sigmoid) {
    std::ranges::transform(logits, scores.begin(), [](float logit) { return 1 / (1 + std::exp(-logit)); });
    return scores;
  }
  float most = logits.front();
  for (const float logit : logits) most = std::fmax(most, logit);
  std::ranges::transform(logits, scores.begin(), [most](float logit) { return std::exp(logit - most); });
  const float sum = std::accumulate(scores.begin(), scores.end(), 0.0F);
  for (float& score : scores) score /= sum;
  return scores;
}

void choose_experts(const RouteArguments& arguments, std::size_t row) {
  const std::size_t experts = arguments.shape.experts;
  const std::size_t choices = arguments.shape.choices;
  const Router& router = arguments.router;
  const std::span logits(&arguments.logits[row * experts], experts);
  const std::vector<float> scores = router_scores(router.score, logits);
  const auto rank = [&](int expert) {
    const bool is_biased = !arguments.selection_bias.empty();
    return rank_of(
        std::bit_cast<std::uint32_t>(is_biased ? scores[expert] + arguments.selection_bias[expert] : logits[expert]));
  };
  std::vector<int> best(experts);
  std::iota(best.begin(), best.end(), 0);
  std::ranges::stable_sort(best, std::ranges::greater(), rank);
  best.resize(choices);

  float sum = 0;
  for (const int expert : best) sum += scores[expert];
  for (std::size_t choice = 0; choice < choices; ++choice) {
    const int expert = best[choice];
    const float gate = (router.normalizes ? scores[expert] / (sum + router.epsilon) : scores[expert]) * router.scale;
    arguments.chosen[row * choices + choice] = expert;
    arguments.gates[row * choices + choice] =
        arguments.expert_scales.empty() ? gate : gate * arguments.expert_scales[expert];
  }
}

void sort_pairs(const ChoiceShape& shape, std::span<const std::int32_t> chosen, std::int32_t* memory,
                const InOut<std::uint64_t>& tally) {
  const Groups<std::int32_t> groups{memory, shape.pairs()};
  std::vector<std::vector<int>> pairs_of(shape.experts);
  for (int pair = 0; pair < std::ssize(chosen); ++pair) {
    const bool is_expert = chosen[pair] >= 0 && chosen[pair] < shape.experts;
    groups.experts()[pair] = is_expert ? chosen[pair] : -1;
    if (is_expert) pairs_of[chosen[pair]].push_back(pair);
  }
  const int most = most_group_pairs(shape.rows);
  int place = 0;
  groups.count() = 0;
  for (int expert = 0; expert < shape.experts; ++expert) {
    const auto count = static_cast<int>(pairs_of[expert].size());
    for (int first = 0; first < count; first += most) {
      groups.set_group(groups.count()++, {expert, place + first, std::min(most, count - first)});
    }
    std::ranges::copy(pairs_of[expert], groups.sorted_pairs() + place);
    place += count;
  }
  groups.sorted_count() = place;
  const std::size_t rows = place / shape.choices;
  if (rows == 0 || 2 * rows > tally.size()) return;
  tally[2 * rows - 2] += 1;
  tally[2 * rows - 1] += std::ranges::count_if(pairs_of, [](const std::vector<int>& pairs) { return !pairs.empty(); });
}

/// [group.count][columns]
std::vector<std::uint16_t> group_input(const NarrowGroupedArguments& arguments, const PairGroup& group) {
  const GroupedShape& shape = arguments.shape;
  std::vector<std::uint16_t> input;
  for (const int pair : std::span(arguments.grouped().sorted_pairs() + group.first, group.count)) {
    const std::uint16_t* row = arguments.input.as<const std::uint16_t>() +
                               input_of(pair, shape.choices, shape.columns, shape.input_per_choice);
    input.insert(input.end(), row, row + shape.columns);
  }
  return input;
}

std::vector<std::uint16_t> group_input(const WideGroupedArguments& arguments, const PairGroup& group) {
  std::vector<std::uint16_t> input;
  for (int place = group.first; place < group.first + group.count; ++place) {
    for (int column = 0; column < arguments.shape.columns; ++column) {
      input.push_back(
          arguments.input.as<const std::uint16_t>()[square_index(place, column, arguments.grouped().pairs)]);
    }
  }
  return input;
}

/// [group.count][outputs] from the plain sums of each gated strip.
template <class Input>
std::vector<float> clamped_products(const GroupedArguments<Input>& arguments, int expert,
                                    const std::vector<float>& sums) {
  const std::size_t outputs = arguments.shape.outputs;
  const auto bias = [&](std::size_t row) { return arguments.bias.empty() ? 0 : arguments.bias_of(expert)[row]; };
  std::vector<float> products(sums.size() / 2);
  for (std::size_t i = 0; i < products.size(); ++i) {
    const std::size_t at = i / 8 * kBlockSide + i % 8;
    float gate = sums[at] + bias(i % outputs);
    float up = sums[at + 8] + bias(outputs + i % outputs);
    clamp_swiglu(gate, up, arguments.shape.swiglu_limit);
    products[i] = gate / (1 + std::exp(-gate)) * up;
  }
  return products;
}

/// [group.count][outputs], of which only the columns of the tile's strips are computed.
template <class Input>
std::vector<float> multiply_group(const GemmTypes& types, const GroupedArguments<Input>& arguments,
                                  const PairGroup& group, Tile tile) {
  const GroupedShape& shape = arguments.shape;
  const std::vector<std::uint16_t> input = group_input(arguments, group);
  const bool clamps = shape.swiglu_limit != 0;
  const int outputs = clamps ? 2 * shape.outputs : shape.outputs;
  std::vector<float> products(std::size_t{1} * group.count * outputs);
  NarrowArguments<Streamed<void>> product{.weights = arguments.weights_of(group.expert),
                                          .input = Span(input.data(), input.size()),
                                          .output = Span(products.data(), products.size()),
                                          .shape = {.rows = group.count,
                                                    .outputs = outputs,
                                                    .strips = shape.strips,
                                                    .units = shape.units,
                                                    .output_type = DataType::fp32,
                                                    .activation = clamps ? Activation::none : shape.activation,
                                                    .gated = shape.gated && !clamps},
                                          .compressed = arguments.compressed};
  if (!arguments.bias.empty() && !clamps) product.bias = Span(arguments.bias_of(group.expert), shape.outputs);
  gemm_on_cpu(types, CpuGemm(product), tile);
  return clamps ? clamped_products(arguments, group.expert, products) : products;
}

void mix_element(const MixArguments& arguments, std::size_t row, std::size_t column) {
  const std::size_t width = arguments.width;
  const std::size_t choices = arguments.shape.choices;
  float sum = 0;
  for (std::size_t pair = row * choices; pair < (row + 1) * choices; ++pair) {
    if (arguments.experts[pair] >= 0) sum += arguments.gates[pair] * arguments.terms[pair * width + column];
  }
  const std::size_t index = row * width + column;
  arguments.output[index] = (arguments.residual.empty() ? 0 : arguments.residual[index]) + sum;
}

template <class Input>
void mix_columns(const GroupedArguments<Input>& arguments, const std::vector<float>& terms, Range columns) {
  const GroupedShape& shape = arguments.shape;
  const std::size_t pairs = arguments.grouped().pairs;
  const std::size_t outputs = arguments.output.bytes() / sizeof(float);
  const MixArguments mixing{.terms = Span(terms.data(), terms.size()),
                            .experts = Span(arguments.grouped().experts(), pairs),
                            .gates = arguments.gates,
                            .residual = Span(arguments.residual.data(), arguments.residual.empty() ? 0 : outputs),
                            .output = Span(arguments.output.template as<float>(), outputs),
                            .shape = {shape.rows, shape.choices},
                            .width = shape.outputs};
  for (int row = 0; row < mixing.shape.live_rows(arguments.live_rows); ++row) {
    for (std::size_t column = columns.begin; column < columns.end; ++column) mix_element(mixing, row, column);
  }
}

/// A tile takes the same strips of every group.
template <class Input>
void multiply_groups(GemmTypes types, const GroupedArguments<Input>& arguments, Tile tile) {
  const GroupedShape& shape = arguments.shape;
  types.layout.columns = shape.columns;
  const std::size_t outputs = shape.outputs;
  const std::size_t strip_columns = shape.gated ? 8 : kBlockSide;
  const Range strips = tile.share(shape.strips);
  const Range columns{strips.begin * strip_columns, std::min(strips.end * strip_columns, outputs)};
  if (strips.begin == strips.end) return;

  const auto groups = arguments.grouped();
  const bool mixes = !arguments.gates.empty();
  std::vector<float> terms(mixes ? groups.pairs * outputs : 0);
  void* to = mixes ? terms.data() : arguments.output.data();
  for (int index = 0; index < groups.count(); ++index) {
    const PairGroup group = groups.group(index);
    const std::vector<float> products = multiply_group(types, arguments, group, tile);
    with_type(shape.output_type, [&]<class T>(T) {
      for (int place = 0; place < group.count; ++place) {
        T* row = static_cast<T*>(to) + groups.sorted_pairs()[group.first + place] * outputs;
        for (std::size_t i = columns.begin; i < columns.end; ++i) row[i] = T(products[place * outputs + i]);
      }
    });
  }
  if (mixes) mix_columns(arguments, terms, columns);
}

}  // namespace

void route_on_cpu(const RouteArguments& arguments, Tile tile) {
  const ChoiceShape& shape = arguments.shape;
  const std::size_t rows = shape.live_rows(arguments.live_rows);
  const auto [begin, end] = tile.share(rows);
  for (std::size_t row = begin; row < end; ++row) {
    std::fill_n(&arguments.chosen[row * shape.choices], shape.choices, -1);
    std::fill_n(&arguments.gates[row * shape.choices], shape.choices, 0.0F);
    if (arguments.uses(static_cast<int>(row))) choose_experts(arguments, row);
  }
  if (arguments.groups.empty()) return;
  sort_pairs(shape, {arguments.chosen.data(), rows * shape.choices}, arguments.groups.data(), arguments.tally);
}

void group_on_cpu(const GroupArguments& arguments, Tile /*tile*/) {
  const ChoiceShape& shape = arguments.shape;
  const std::size_t rows = shape.live_rows(arguments.live_rows);
  sort_pairs(shape, {arguments.chosen.data(), rows * shape.choices}, arguments.groups.data(), arguments.tally);
}

void round_on_cpu(DataType type, const RoundArguments& arguments, Tile tile) {
  const std::size_t columns = arguments.columns;
  const bool has_norm = !arguments.norm.empty();
  const auto [begin, end] = tile.share(GemmShape{arguments.rows}.live_rows(arguments.live_rows));
  for (std::size_t row = begin; row < end; ++row) {
    const std::span values(&arguments.input[row * columns], columns);
    const float square =
        std::inner_product(values.begin(), values.end(), values.begin(), 0.0F) / static_cast<float>(columns);
    const float scale = 1 / std::sqrt(square + arguments.norm_epsilon);
    with_type(type, [&]<class T>(T) {
      for (std::size_t i = 0; i < columns; ++i) {
        arguments.output.as<T>()[row * columns + i] = T(has_norm ? values[i] * scale * arguments.norm[i] : values[i]);
      }
    });
  }
}

void gather_on_cpu(const GatherArguments& arguments, Tile tile) {
  const Groups<const std::int32_t> groups{arguments.groups.data(), arguments.shape.pairs()};
  const auto [begin, end] = tile.share(groups.sorted_count());
  for (std::size_t place = begin; place < end; ++place) {
    const std::uint16_t* row =
        arguments.input.as<const std::uint16_t>() +
        input_of(groups.sorted_pairs()[place], arguments.shape.choices, arguments.columns, arguments.input_per_choice);
    for (int column = 0; column < arguments.padded_columns; ++column) {
      arguments.tiled.as<std::uint16_t>()[square_index(place, column, groups.pairs)] =
          column < arguments.columns ? row[column] : 0;
    }
  }
}

void grouped_gemm_on_cpu(GemmTypes types, const NarrowGroupedArguments& arguments, Tile tile) {
  multiply_groups(types, arguments, tile);
}

void grouped_gemm_on_cpu(GemmTypes types, const WideGroupedArguments& arguments, Tile tile) {
  multiply_groups(types, arguments, tile);
}

void mix_on_cpu(const MixArguments& arguments, Tile tile) {
  const auto [begin, end] = tile.share(arguments.shape.live_rows(arguments.live_rows));
  for (std::size_t row = begin; row < end; ++row) {
    for (int column = 0; column < arguments.width; ++column) mix_element(arguments, row, column);
  }
}

}  // namespace everkernel::detail
