// Checks a Gemm, and turns it into tasks.
#include <everkernel/gemm.hpp>

#include <algorithm>
#include <limits>

#include "kernels/gemm/layout.hpp"
#include "kernels/gemm/links.hpp"
#include "kernels/gemm/types.hpp"

namespace everkernel {
namespace detail {
namespace {

constexpr int kMostElements = std::numeric_limits<int>::max();

/// A smaller model's step of up to 8 rows is a chain of latencies, which the narrow GEMM's hand-offs keep short.
constexpr int kLeastMediumSide = 3072;

static_assert(kMediumRows == kMaxRows);

/// The scratch is the wide GEMM's counters and partial sums, then a tiled input.
std::size_t split_bytes(int rows) {
  constexpr std::size_t kRowBytes = sizeof(float) * kWideStrips * kBlockSide;
  return kSplitCounterBytes + kMaxSplitTiles * kRowBytes * (rows <= kMediumRows ? 0 : most_split_rows(rows));
}

std::size_t tiled_bytes(int rows, int padded_columns, int square_parts) {
  return sizeof(Bf16) * tiled_rows(rows) * padded_columns + sizeof(float) * square_parts * square_pitch(rows);
}

int given_square_parts(int rows, int columns) { return ceil_div(columns, square_part_columns(rows)); }

/// Of a medium or wide GEMM's input.
int square_parts(const Gemm& gemm, const Links& links) {
  if (gemm.norm.empty() || !scales_late(gemm.weights.type)) return 0;
  return links.tiled_input ? given_square_parts(gemm.rows, gemm.weights.columns) : 1;
}

/// The same, with each span cut to the size that is used.
Gemm checked(Gemm gemm, const Links& links) {
  const PackedMatrix& matrix = gemm.weights;
  // A compressed matrix is shorter than this, with all of its records.
  gemm.weights.data = matrix.data.slice(0, layout_of(matrix).bytes());
  require_range("Gemm::rows", gemm.rows, 1, kMostElements / (std::max(matrix.rows, matrix.columns) + 128) / 8 * 8);
  if (!(gemm.norm_epsilon >= 0)) throw InvalidArgument("Gemm::norm_epsilon must be 0 or more.");
  gemm.activation = gemm.activation.value_or(matrix.gated ? Activation::silu : Activation::none);
  require_range("Gemm::activation", static_cast<int>(*gemm.activation), 0, static_cast<int>(Activation::gelu_tanh));

  const auto rows = [&](bool tiled) -> std::size_t { return tiled ? tiled_rows(gemm.rows) : gemm.rows; };
  const auto optional = [](const char* what, auto span, std::size_t size, std::size_t alignment) {
    return span.empty() ? span : exactly(what, span, size, alignment);
  };
  auto& [input, input_type] = gemm.input;
  auto& [output, output_type] = gemm.output;
  input =
      links.tiled_input
          ? exactly("Gemm::input", input, tiled_bytes(gemm.rows, matrix.columns, square_parts(gemm, links)), 16)
          : exactly("Gemm::input", input, rows(false) * matrix.columns * size_of(input_type), 4 * size_of(input_type));
  gemm.norm = optional("Gemm::norm", gemm.norm, matrix.columns, 16);
  gemm.bias = optional("Gemm::bias", gemm.bias, matrix.rows, 4);
  gemm.residual = optional("Gemm::residual", gemm.residual, rows(false) * outputs_of(matrix), 4);
  gemm.live_rows = gemm.live_rows.slice(0, 1);
  output = exactly("Gemm::output", output, rows(links.tiled_output) * outputs_of(matrix) * size_of(output_type),
                   size_of(output_type));

  require_apart("Gemm::input", input, "Gemm::output", output);
  if (output_type != DataType::fp32 || gemm.residual.data() != output.data()) {
    require_apart("Gemm::residual", gemm.residual, "Gemm::output", output);
  }
  return gemm;
}

GemmShape shape_of(const Gemm& gemm, Delivery delivery, int square_parts = 0) {
  const PackedLayout layout = layout_of(gemm.weights);
  return {.rows = gemm.rows,
          .outputs = outputs_of(gemm.weights),
          .strips = layout.strips(),
          .units = layout.units(),
          .norm_epsilon = gemm.norm_epsilon,
          .square_parts = square_parts,
          .output_type = gemm.output.type,
          .activation = gemm.activation.value_or(Activation::none),
          .gated = layout.gated,
          .delivery = delivery};
}

GemmTypes types_of(const Gemm& gemm, bool only_logits = false) {
  return {gemm.weights.type, gemm.input.type, layout_of(gemm.weights), gemm.weights.storage != Storage::plain,
          only_logits};
}

template <class Weights>
Task narrow(const Gemm& gemm, const Links& links) {
  return narrow_type<Weights>(types_of(gemm), gemm.rows == 1, !gemm.norm.empty(), links.matches_one_row)(
      {.weights = gemm.weights.data,
       .input = {gemm.input.data, links.polls_input},
       .norm = gemm.norm,
       .bias = gemm.bias,
       .residual = {gemm.residual, links.polls_residual},
       .live_rows = gemm.live_rows,
       .output = gemm.output.data,
       .shape = shape_of(gemm, links.hands_off ? Delivery::handed : Delivery::plain),
       .compressed = gemm.weights.storage == Storage::compressed});
}

Task narrow(const Gemm& gemm, const Links& links) {
  return gemm.constant_weights ? narrow<Constant<void>>(gemm, links) : narrow<Streamed<void>>(gemm, links);
}

bool can_give_pairs(const Gemm& gemm) {
  return gemm.output.type == gemm.weights.type && gemm.residual.empty() && gemm.weights.rows % kBlockSide == 0 &&
         reinterpret_cast<std::uintptr_t>(gemm.output.data.data()) % 8 == 0;
}

Ending ending_of(const Gemm& gemm, const GemmShape& shape, const Links& links) {
  if (gemm.weights.rows % (kWideStrips * kBlockSide) != 0) return Ending::any;
  const bool activates = shape.activation != Activation::none;
  if (shape.gated && activates && shape.delivery == Delivery::tiled) return Ending::gate;
  if (shape.gated || activates || shape.output_type != DataType::fp32) return Ending::any;
  const bool is_bare = gemm.bias.empty() && gemm.residual.empty() && links.normed.empty();
  return is_bare && links.has_own_format ? Ending::logits : Ending::floats;
}

/// What a medium and a wide GEMM have in common.
template <class Arguments>
Arguments tiled_arguments(const Gemm& gemm, const Links& links, Span<const void> input) {
  Arguments arguments{.weights = gemm.weights.data,
                      .input = input,
                      .live_rows = gemm.live_rows,
                      .bias = gemm.bias,
                      .residual = gemm.residual,
                      .output = gemm.output.data,
                      .compressed = gemm.weights.storage == Storage::compressed};
  const Delivery untiled = can_give_pairs(gemm) ? Delivery::pairs : Delivery::plain;
  arguments.shape = shape_of(gemm, links.tiled_output ? Delivery::tiled : untiled, square_parts(gemm, links));
  if (links.hands_off) arguments.shape.delivery = Delivery::handed;
  arguments.ending = ending_of(gemm, arguments.shape, links);
  if (!links.normed.empty()) {
    arguments.next_norm = exactly("Gemm::norm", links.next_norm, gemm.weights.rows, 16);
    arguments.normed = exactly("Links::normed", links.normed, normed_bytes(gemm.rows, gemm.weights.rows), 16);
  }
  return arguments;
}

template <class Weights>
std::vector<Task> medium_or_wide(const Gemm& gemm, const Links& links) {
  const int columns = gemm.weights.columns;
  const Span<void> scratch = exactly("Gemm::scratch", gemm.scratch, gemm_scratch_bytes(gemm.rows, columns), 16);
  require_apart("Gemm::scratch", scratch, "Gemm::input", gemm.input.data);
  require_apart("Gemm::scratch", scratch, "Gemm::output", gemm.output.data);

  std::vector<Task> tasks;
  Span<const void> input = gemm.input.data;
  if (!links.tiled_input) {
    const int padded_columns = layout_of(gemm.weights).padded_columns();
    const Span<void> tiled =
        scratch.slice(split_bytes(gemm.rows), tiled_bytes(gemm.rows, padded_columns, square_parts(gemm, links)));
    tasks.push_back(tiling_type(gemm.input.type, gemm.weights.type, !gemm.norm.empty())(
        {input, gemm.norm, gemm.live_rows, tiled, gemm.rows, columns, padded_columns, gemm.norm_epsilon}));
    input = tiled;
  }
  if (kind_of(gemm) == GemmKind::medium) {
    const auto arguments = tiled_arguments<MediumArguments<Weights>>(gemm, links, input);
    const GemmTypes types = types_of(gemm, arguments.ending == Ending::logits);
    // Two tiles share the 32 rows of a quantised matrix.
    const int most_patches = gemm.weights.quantization == Quantization::none ? 4 : 2;
    tasks.push_back(medium_type<Weights>(types, std::min(square_pitch(gemm.rows) / 8, most_patches))(arguments));
  } else {
    auto arguments = tiled_arguments<WideArguments<Weights>>(gemm, links, input);
    arguments.scratch = scratch.slice(0, split_bytes(gemm.rows));
    tasks.push_back(wide_type<Weights>(types_of(gemm, arguments.ending == Ending::logits))(arguments));
  }
  return tasks;
}

bool reads_whole_tiles(const Gemm& gemm) {
  return kind_of(gemm) != GemmKind::narrow && gemm.weights.columns == layout_of(gemm.weights).padded_columns();
}

}  // namespace

GemmKind kind_of(const Gemm& gemm) {
  if (gemm.rows > kMediumRows) return GemmKind::wide;
  if (gemm.rows == 1 || gemm.scratch.empty()) return GemmKind::narrow;
  const bool is_small = std::min(gemm.weights.rows, gemm.weights.columns) < kLeastMediumSide;
  return gemm.rows <= kNarrowRows && is_small ? GemmKind::narrow : GemmKind::medium;
}

bool can_take_tiled(const Gemm& gemm) {
  return reads_whole_tiles(gemm) && gemm.norm.empty() && gemm.input.type == gemm.weights.type;
}

bool can_give_tiled(const Gemm& gemm) { return kind_of(gemm) != GemmKind::narrow && can_give_pairs(gemm); }

bool can_poll(const Gemm& gemm) { return kind_of(gemm) == GemmKind::narrow && gemm.rows <= kNarrowRows; }

bool can_hand_off(const Gemm& gemm) {
  if (gemm.output.type == DataType::fp32) return gemm.rows <= kNarrowRows;
  // 16-bit numbers go in pairs.
  return can_poll(gemm) && outputs_of(gemm.weights) % 2 == 0;
}

bool can_take_normed(const Gemm& gemm) {
  return reads_whole_tiles(gemm) && !gemm.norm.empty() && scales_late(gemm.weights.type);
}

bool can_give_normed(const Gemm& gemm) {
  return kind_of(gemm) != GemmKind::narrow && scales_late(gemm.weights.type) && !gemm.weights.gated &&
         gemm.output.type == DataType::fp32;
}

std::size_t normed_bytes(int rows, int columns) {
  return tiled_bytes(rows, columns, given_square_parts(rows, columns));
}

std::vector<Task> linked_gemm(const Gemm& gemm, const Links& links) {
  const Gemm exact = checked(gemm, links);
  if (kind_of(exact) == GemmKind::narrow) return {narrow(exact, links)};
  return exact.constant_weights ? medium_or_wide<Constant<void>>(exact, links)
                                : medium_or_wide<Streamed<void>>(exact, links);
}

}  // namespace detail

std::vector<Task> gemm(const Gemm& description) { return detail::linked_gemm(description, {}); }

std::size_t gemm_scratch_bytes(int rows, int columns) {
  detail::require_range("Gemm::rows", rows, 1, detail::kMostElements / 128);
  detail::require_range("PackedMatrix::columns", columns, 1, detail::kMostElements / 2);
  if (rows == 1) return detail::kSplitCounterBytes;
  return detail::split_bytes(rows) + detail::tiled_bytes(rows, detail::ceil_div(columns, 128) * 128, 1);
}

}  // namespace everkernel
