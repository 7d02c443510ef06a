// The arguments of the GEMM's tasks.
#pragma once

#include <everkernel/hand_off.hpp>
#include <everkernel/tile.hpp>

#include <device/protocol/layout.hpp>
#include <kernels/common/tiled.hpp>
#include <kernels/gemm/packed_layout.hpp>

namespace everkernel::detail {

/// The narrow GEMM takes rows 8 at a time, as the columns of mma's B operand.
inline constexpr int kNarrowRows = 8;

/// The strips and the most rows in one of the wide GEMM's items.
inline constexpr int kWideStrips = 8;
inline constexpr int kMostWideRows = 256;

/// It splits the columns among at most so many tiles in all, of up to so many rows each.
inline constexpr int kMaxSplitTiles = 144;
EVERKERNEL_PORTABLE constexpr int most_split_rows(int rows) { return smaller(ceil_div(rows, 64) * 64, kMostWideRows); }
/// Its scratch starts with counters.
inline constexpr int kSplitCounterBytes = 32 * kMaxSplitTiles;

/// bf16 has the range of a float, so a norm's scale can wait for the sums, and the product need not wait for it.
EVERKERNEL_PORTABLE constexpr bool scales_late(DataType weights) { return weights == DataType::bf16; }

/// Who reads a GEMM's output.
enum class Delivery : std::uint8_t {
  plain,
  handed,  ///< A task that polls it.
  tiled,   ///< A medium or wide GEMM.
  pairs,   ///< Plain, in the weights' type, and aligned for stores of four.
};

/// Nothing overlaps a medium or wide GEMM's epilogue, so a transformer's have code of their own. They are for matrices
/// that have all the strips of their last item.
enum class Ending : std::uint8_t {
  any,
  gate,    ///< An activation and a gate, to a tiled output.
  floats,  ///< Neither, to fp32.
  logits,  ///< The same, with no bias, residual or normed output. A variant has either this one or all others.
};

struct GemmShape {
  int rows;
  int outputs;  // In a row of the output.
  int strips;
  int units;
  float norm_epsilon;
  int square_parts;  // That follow a tiled input, if the norm's scale is left to this GEMM.
  DataType output_type;
  Activation activation;
  bool gated;
  Delivery delivery;

  /// `word` is empty or holds their number.
  template <class View>
  EVERKERNEL_PORTABLE int live_rows(const View& word) const {
    return word.empty() ? rows : larger(0, smaller(word[0], rows));
  }
};

/// `Weights` is Constant<void> or Streamed<void>.
template <class Weights>
struct NarrowArguments {
  Weights weights;
  Handed<void> input;
  In<float> norm;
  In<float> bias;
  Handed<float> residual;
  In<std::int32_t> live_rows;
  Out<void> output;
  GemmShape shape;
  bool compressed;  // The variants for compressed weights also read those that stayed plain.
};

/// With `next_norm`, the output also goes to `normed`, ready for a GEMM that has those gains: see tiled.hpp.
template <class Weights, bool kIsHead = false>
struct MediumArguments {
  static constexpr bool kOnlyLogits = kIsHead;

  Weights weights;
  In<void> input;  // Tiled.
  In<std::int32_t> live_rows;
  In<float> bias;
  In<float> residual;
  In<float> next_norm;
  Out<void> output;
  Out<void> normed;
  GemmShape shape;
  Ending ending;
  bool compressed;
};

template <class Weights, bool kIsHead = false>
struct WideArguments {
  static constexpr bool kOnlyLogits = kIsHead;

  Weights weights;
  Streamed<void> input;  // Tiled.
  Streamed<std::int32_t> live_rows;
  In<float> bias;
  In<float> residual;
  In<float> next_norm;
  Out<void> output;
  Out<void> normed;
  InOut<void> scratch;
  GemmShape shape;
  Ending ending;
  bool compressed;
};

static_assert(sizeof(WideArguments<Constant<void>>) <= kStagedArgumentBytes);

/// For the task that normalises, rounds and tiles a medium or wide GEMM's input.
struct TilingArguments {
  In<void> input;
  In<float> norm;
  In<std::int32_t> live_rows;
  Out<void> tiled;
  int rows;
  int columns;
  int padded_columns;
  float norm_epsilon;
};

}  // namespace everkernel::detail
