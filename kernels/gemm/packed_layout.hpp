// Where a packed matrix keeps each weight, scale and zero.
#pragma once

#include <everkernel/gemm_kinds.hpp>
#include <everkernel/numbers.hpp>

#include <kernels/common/fragment.hpp>

namespace everkernel::detail {

/// Strips of 16 rows follow each other, so an SM's share is one run of bytes, however many SMs there are. A gated strip
/// holds 8 rows of the gate above the same 8 of the up projection.
///
/// A strip is a row of units. A 16-bit unit is 64 columns, as squares of 8 x 8 that ldmatrix and wgmma can read: those
/// of the upper 8 rows, then those of the lower. A quantised unit is the codes of 128 columns, then the scales and
/// zeros of each of its groups; every 512 bytes of codes give each lane of a warp its part of two or four blocks.
///
/// The columns that pad the last unit must be finite, scales included. The rows that pad the last strip may hold
/// anything.
struct PackedLayout {
  int rows;
  int columns;
  bool gated;
  Quantization quantization = Quantization::none;
  int group = 128;

  EVERKERNEL_PORTABLE constexpr bool is(Quantization kind) const { return quantization == kind; }
  EVERKERNEL_PORTABLE constexpr int code_bits() const {
    return is(Quantization::none) ? 16 : is(Quantization::fp8) ? 8 : 4;
  }
  EVERKERNEL_PORTABLE constexpr int unit_columns() const { return is(Quantization::none) ? 64 : 128; }
  EVERKERNEL_PORTABLE constexpr int code_bytes() const { return kBlockSide * unit_columns() * code_bits() / 8; }
  /// For each of the 16 rows: an fp32 scale for FP8; a 16-bit scale, and further on a byte of zero, for INT4.
  EVERKERNEL_PORTABLE constexpr int group_bytes() const {
    return is(Quantization::none) ? 0 : is(Quantization::fp8) ? 64 : 48;
  }
  EVERKERNEL_PORTABLE constexpr int unit_bytes() const { return code_bytes() + 128 / group * group_bytes(); }

  EVERKERNEL_PORTABLE constexpr int strips() const { return ceil_div(rows, kBlockSide); }
  EVERKERNEL_PORTABLE constexpr int units() const { return ceil_div(columns, unit_columns()); }
  EVERKERNEL_PORTABLE constexpr int padded_columns() const { return units() * unit_columns(); }
  EVERKERNEL_PORTABLE constexpr std::size_t strip_bytes() const { return std::size_t{1} * units() * unit_bytes(); }
  EVERKERNEL_PORTABLE constexpr std::size_t bytes() const { return strips() * strip_bytes(); }

  /// The row's place among the rows of all strips.
  EVERKERNEL_PORTABLE constexpr unsigned place_of(int row) const {
    if (!gated) return row;
    const unsigned up = row >= rows / 2 ? 1 : 0, within = row - up * (rows / 2);
    return within / 8 * kBlockSide + 8 * up + within % 8;
  }

  /// A weight's position, counted in codes: 16-bit numbers, bytes, or nibbles with the low one first.
  EVERKERNEL_PORTABLE constexpr std::size_t index(int row, int column) const {
    const unsigned place = place_of(row), at = column;
    if (is(Quantization::none)) {
      return place / kBlockSide * (strip_bytes() / 2) + at / 64 * 1024 + place / 8 % 2 * 512 + at % 64 / 8 * 64 +
             place % 8 * 8 + at % 8;
    }
    const std::size_t each_byte = is(Quantization::int4) ? 2 : 1;
    return unit_offset(place, at) * each_byte + code_in_unit(place % kBlockSide, at % 128);
  }

  /// For a quantised matrix. An INT4 word holds the low halves of a fragment's four registers, then the high halves.
  EVERKERNEL_PORTABLE constexpr unsigned code_in_unit(unsigned row, unsigned column) const {
    const unsigned block = column / kBlockSide, at = fragment_index(row, column % kBlockSide);
    if (is(Quantization::fp8)) return block / 2 * 512 + at / 8 * 16 + block % 2 * 8 + at % 8;
    return block / 4 * 1024 + at / 8 * 32 + block % 4 * 8 + at % 2 * 4 + at % 8 / 2;
  }

  /// In bytes: a float for FP8, a number of the matrix's type for INT4.
  EVERKERNEL_PORTABLE constexpr std::size_t scale_offset(int row, int column) const {
    const std::size_t each = is(Quantization::fp8) ? 4 : 2;
    return group_offset(place_of(row), column) + pair_index(place_of(row)) * each;
  }

  /// In bytes: INT4's zero, from 0 to 16.
  EVERKERNEL_PORTABLE constexpr std::size_t zero_offset(int row, int column) const {
    return group_offset(place_of(row), column) + 32 + pair_index(place_of(row));
  }

 private:
  /// A lane needs rows r and r + 8, so they are neighbours.
  static EVERKERNEL_PORTABLE constexpr unsigned pair_index(unsigned place) { return place % 8 * 2 + place / 8 % 2; }

  EVERKERNEL_PORTABLE constexpr std::size_t unit_offset(unsigned place, unsigned column) const {
    return place / kBlockSide * strip_bytes() + std::size_t{column / 128} * unit_bytes();
  }

  EVERKERNEL_PORTABLE constexpr std::size_t group_offset(unsigned place, unsigned column) const {
    return unit_offset(place, column) + code_bytes() + std::size_t{column % 128 / group} * group_bytes();
  }
};

/// The value of an e4m3 code, but 480 for its NaN, which a packed matrix must not hold.
EVERKERNEL_PORTABLE float e4m3_value(std::uint8_t code) {
  Fp16 half;
  half.bits = static_cast<std::uint16_t>((code & 0x80) << 8 | (code & 0x7F) << 7);
  return static_cast<float>(half) * 256;
}

/// One weight of a packed matrix whose type is T, exactly.
template <class T>
EVERKERNEL_PORTABLE float weight_at(const PackedLayout& layout, const void* packed, int row, int column) {
  const std::size_t index = layout.index(row, column);
  if (layout.is(Quantization::none)) return static_cast<float>(static_cast<const T*>(packed)[index]);
  const auto* bytes = static_cast<const std::uint8_t*>(packed);
  const void* scale = bytes + layout.scale_offset(row, column);
  if (layout.is(Quantization::fp8)) return e4m3_value(bytes[index]) * *static_cast<const float*>(scale);
  const int code = bytes[index / 2] >> index % 2 * 4 & 15;
  return static_cast<float>(code - bytes[layout.zero_offset(row, column)]) *
         static_cast<float>(*static_cast<const T*>(scale));
}

}  // namespace everkernel::detail
