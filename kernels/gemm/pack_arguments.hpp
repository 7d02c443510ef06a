// The arguments of the task that packs a matrix, and its work on two values.
#pragma once

#include <everkernel/tile.hpp>

#include <kernels/gemm/packed_layout.hpp>

namespace everkernel::detail {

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

}  // namespace everkernel::detail
