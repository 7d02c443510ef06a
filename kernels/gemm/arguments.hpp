// The arguments of the GEMM's tasks.
#pragma once

#include <everkernel/hand_off.hpp>
#include <everkernel/tile.hpp>

#include <kernels/common/tiled.hpp>
#include <kernels/gemm/packed_layout.hpp>

namespace everkernel::detail {

/// The narrow GEMM takes rows 8 at a time, as the columns of mma's B operand.
inline constexpr int kNarrowRows = 8;

/// The wide GEMM splits the columns among at most so many tiles in all, of up to so many rows each.
inline constexpr int kMaxSplitTiles = 144;
inline constexpr int kMaxSplitRows = 128;
/// Its scratch starts with counters.
inline constexpr int kSplitCounterBytes = 32 * kMaxSplitTiles;

/// Who reads a GEMM's output.
enum class Delivery : std::uint8_t {
  plain,
  handed,  ///< A task that polls it.
  tiled,   ///< A wide GEMM.
  pairs,   ///< Plain, in the weights' type, and aligned for stores of four.
};

struct GemmShape {
  int rows;
  int outputs;  // In a row of the output.
  int strips;
  int units;
  float norm_epsilon;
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
};

template <class Weights>
struct WideArguments {
  Weights weights;
  Streamed<void> input;  // Tiled.
  Streamed<std::int32_t> live_rows;
  In<float> bias;
  In<float> residual;
  Out<void> output;
  InOut<void> scratch;
  GemmShape shape;
};

/// For the task that normalises, rounds and tiles a wide GEMM's input.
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
