// The packed layout of a matrix, and the arguments of the tasks that write and use it.
#pragma once

#include <everkernel/numbers.hpp>
#include <everkernel/tile.hpp>

#include <kernels/common/fragment.hpp>

namespace everkernel::detail {

/// Strips of 16 rows follow each other, and each is its blocks in order along the columns, zero-padded to a whole
/// block. So an SM's share is one run of bytes, however many SMs there are. A gated strip holds 8 rows of the gate
/// above the same 8 of the up projection.
struct PackedLayout {
  int rows;
  int columns;
  bool gated;

  EVERKERNEL_PORTABLE constexpr int strips() const { return ceil_div(rows, kBlockSide); }
  EVERKERNEL_PORTABLE constexpr int blocks_per_strip() const { return ceil_div(columns, kBlockSide); }
  EVERKERNEL_PORTABLE constexpr int padded_columns() const { return blocks_per_strip() * kBlockSide; }

  EVERKERNEL_PORTABLE constexpr std::size_t index(int row, int column) const {
    const int up = gated && row >= rows / 2 ? 1 : 0;
    const auto place = static_cast<unsigned>(row - up * (rows / 2));
    const std::size_t strip = gated ? place / 8 : place / kBlockSide;
    const unsigned within = gated ? place % 8 + 8 * up : place % kBlockSide;
    const auto at = static_cast<unsigned>(column);
    return (strip * blocks_per_strip() + at / kBlockSide) * kBlockElements + fragment_index(within, at % kBlockSide);
  }
};

struct PackArguments {
  In<void> source;
  InOut<void> packed;
  PackedLayout layout;
  int first_row;
  int rows;
  DataType source_type;
  DataType packed_type;
};

/// Packs one pair of neighbouring values. The types are chosen at run time, so that loading compiles one variant.
EVERKERNEL_PORTABLE void pack_values(const PackArguments& arguments, int row, int column) {
  const PackedLayout& layout = arguments.layout;
  const std::size_t from = static_cast<std::size_t>(row) * layout.columns + column;
  const std::size_t to = layout.index(arguments.first_row + row, column);
  for (int i = 0; i < 2; ++i) {
    float value = 0;
    if (column < layout.columns) {
      if (arguments.source_type == DataType::fp32) value = arguments.source.as<const float>()[from + i];
      if (arguments.source_type == DataType::bf16)
        value = static_cast<float>(arguments.source.as<const Bf16>()[from + i]);
      if (arguments.source_type == DataType::fp16)
        value = static_cast<float>(arguments.source.as<const Fp16>()[from + i]);
    }
    arguments.packed.as<std::uint16_t>()[to + i] =
        arguments.packed_type == DataType::bf16 ? Bf16(value).bits : Fp16(value).bits;
  }
}

/// `Weights` is Constant<void> or Streamed<void>.
template <class Weights>
struct GemmArguments {
  Weights weights;
  In<void> input;
  In<float> norm;
  In<float> bias;
  In<float> residual;
  In<std::int32_t> live_rows;
  Out<void> output;
  int rows;
  int outputs;  // In a row of `output`.
  int strips;
  float norm_epsilon;
};

}  // namespace everkernel::detail
