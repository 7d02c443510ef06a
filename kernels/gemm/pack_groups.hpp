// Packs a matrix whose format has scales, with one thread for each group of a row. A Coder gives a group's scale, its
// zero and its codes.
#pragma once

#include <kernels/gemm/pack_arguments.hpp>

namespace everkernel::detail {

/// Takes codes, scales and zeros as they are.
template <class Packed>
struct CopyCodes {
  using Format = Packed;

  float scale = 0;
  int zero = 0;
  std::uint64_t blocks = 0;

  EVERKERNEL_PORTABLE CopyCodes(const PackArguments& arguments, const Group& group) {
    if (group.begin >= group.end) return;
    const PackedLayout& layout = arguments.layout;
    const std::size_t at =
        std::size_t{1} * group.row * ceil_div(layout.columns, layout.group) + group.begin / layout.group;
    scale = arguments.scales[at];
    if constexpr (Format::kZeroBytes == 1) zero = arguments.zeros[at];
    if constexpr (Format::kZeroBytes > 1) {
      for (int i = 0; i < Format::kZeroBytes; ++i) {
        const std::uint8_t block = arguments.zeros[at * Format::kZeroBytes + i];
        if (is_e4m3_nan(block)) scale = not_a_number();
        blocks |= std::uint64_t{block} << 8 * i;
      }
    }
  }

  EVERKERNEL_PORTABLE int code(const PackArguments& arguments, int row, int column) {
    const std::size_t index = arguments.source_index(row, arguments.order.empty() ? column : arguments.order[column]);
    const int stored = Format::load_code(arguments.source.as<const std::uint8_t>(), index);
    if (!Format::is_nan(stored)) return stored;
    scale = not_a_number();
    return 0;
  }
};

/// Rounds numbers.
template <class Packed>
struct RoundNumbers : Packed::Quantizer {
  using Format = Packed;

  EVERKERNEL_PORTABLE RoundNumbers(const PackArguments& arguments, const Group& group)
      : Packed::Quantizer(arguments, group) {}
};

template <class Coder>
EVERKERNEL_PORTABLE void pack_group(const PackArguments& arguments, int source_row, int begin) {
  using Format = typename Coder::Format;
  const PackedLayout& layout = arguments.layout;
  const int row = arguments.first_row + source_row;
  auto* bytes = arguments.packed.as<std::uint8_t>();

  Coder coder(arguments, {source_row, begin, smaller(begin + layout.group, layout.columns)});
  const unsigned place = layout.place_of(row) % kBlockSide;
  const std::size_t unit = layout.index<Format>(row, begin) - Format::code_index(place, begin % Format::kUnitColumns);
  EVERKERNEL_KEEP_LOOP
  for (int column = begin; column < begin + layout.group; ++column) {
    const int code = column < layout.columns ? coder.code(arguments, source_row, column) : coder.zero;
    Format::store_code(bytes, unit + Format::code_index(place, column % Format::kUnitColumns), code);
  }
  Format::store_scale(bytes + layout.scale_offset<Format>(row, begin), coder.scale, arguments.packed_type);
  if constexpr (Format::kZeroBytes == 1) bytes[layout.zero_offset<Format>(row, begin)] = coder.zero;
  if constexpr (Format::kZeroBytes > 1) {
    *reinterpret_cast<std::uint64_t*>(bytes + layout.zero_offset<Format>(row, begin)) = coder.blocks;
  }
}

EVERKERNEL_PORTABLE int groups_in_row(const PackedLayout& layout) { return layout.padded_columns() / layout.group; }

/// Rows r and r + 8 of a strip share their bytes, so the thread of the first packs the second too.
template <class Coder>
EVERKERNEL_PORTABLE void pack_groups(const PackArguments& arguments, std::size_t item) {
  const PackedLayout& layout = arguments.layout;
  const auto row = static_cast<int>(item / groups_in_row(layout));
  const auto begin = static_cast<int>(item - std::size_t{1} * row * groups_in_row(layout)) * layout.group;
  const int apart = layout.gated ? layout.rows / 2 : 8;
  const bool is_second = layout.place_of(arguments.first_row + row) % kBlockSide >= 8;
  if (is_second && row >= apart) return;
  const int last = is_second || row + apart >= arguments.rows ? row : row + apart;
  EVERKERNEL_KEEP_LOOP
  for (int each = row; each <= last; each += apart) pack_group<Coder>(arguments, each, begin);
}

}  // namespace everkernel::detail
