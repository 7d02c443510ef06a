// Weights as e4m3 * scale, with an fp32 scale for each row and 128 columns.
#pragma once

#include <kernels/gemm/formats/group.hpp>

namespace everkernel::detail {

/// The value of an e4m3 code, but 480 for its NaN, which a packed matrix must not hold.
EVERKERNEL_PORTABLE float e4m3_value(std::uint8_t code) {
  Fp16 half;
  half.bits = static_cast<std::uint16_t>((code & 0x80) << 8 | (code & 0x7F) << 7);
  return static_cast<float>(half) * 256;
}

EVERKERNEL_PORTABLE bool is_e4m3_nan(std::uint8_t code) { return (code & 0x7F) == 0x7F; }

/// Rounds to nearest, ties to even. `value` is at most 464 in size.
EVERKERNEL_PORTABLE int e4m3_code(float value) {
  const float size = value < 0 ? -value : value;
  // The steps are even below 2^-5, and then double with each power of two.
  int exponent = 0;
  auto steps = static_cast<unsigned>(size * 0x1p22F);
  const bool inexact = static_cast<float>(steps) != size * 0x1p22F;
  EVERKERNEL_KEEP_LOOP
  while (steps >> exponent >= 16 << 13) ++exponent;
  const int shift = exponent + 13;
  steps += (1U << (shift - 1)) - 1 + (inexact ? 1 : steps >> shift & 1);
  return (value < 0 ? 0x80 : 0) + 8 * exponent + static_cast<int>(steps >> shift);
}

/// Gives the group's largest weight the largest code.
class QuantizeFp8 {
 public:
  float scale = not_a_number();
  int zero = 0;

  template <class Source>
  EVERKERNEL_PORTABLE QuantizeFp8(const Source& source, const Group& group) {
    const Extremes extremes(source, group);
    if (!extremes.finite) return;
    scale = at_least(at_least(extremes.high, -extremes.low) * (1.0F / 448), 0x1p-100F);
    inverse_ = 1 / scale;
  }

  template <class Source>
  EVERKERNEL_PORTABLE int code(const Source& source, int row, int column) const {
    return inverse_ == 0 ? 0 : e4m3_code(source.number(row, column) * inverse_);
  }

 private:
  float inverse_ = 0;
};

/// Every 512 bytes of codes give each lane of a warp its part of two blocks.
struct Fp8Format {
  static constexpr Quantization kKind = Quantization::fp8;
  static constexpr const char* kName = "fp8";
  static constexpr int kCodeBits = 8;
  static constexpr int kUnitColumns = 128;
  static constexpr int kNeighbours = 2;
  static constexpr int kScaleBytes = 4;
  static constexpr int kZeroBytes = 0;
  static constexpr int kLeastGroup = 128;
  static constexpr int kMostGroup = 128;
  static constexpr const char* kType = "Fp8Format";
  using Quantizer = QuantizeFp8;

  static EVERKERNEL_PORTABLE constexpr unsigned code_index(unsigned row, unsigned column) {
    const unsigned block = column / kBlockSide;
    const unsigned at = fragment_index(row, column % kBlockSide);
    return block / 2 * 512 + at / 8 * 16 + block % 2 * 8 + at % 8;
  }

  template <class T>
  static EVERKERNEL_PORTABLE float weight(const std::uint8_t* codes, std::size_t index, const std::uint8_t* scale,
                                          const std::uint8_t* /*zero*/) {
    return e4m3_value(codes[index]) * *reinterpret_cast<const float*>(scale);
  }

  static EVERKERNEL_PORTABLE int load_code(const std::uint8_t* codes, std::size_t index) { return codes[index]; }
  static EVERKERNEL_PORTABLE bool is_nan(int code) { return is_e4m3_nan(code); }
  static EVERKERNEL_PORTABLE void store_code(std::uint8_t* codes, std::size_t index, int code) { codes[index] = code; }

  static EVERKERNEL_PORTABLE void store_scale(std::uint8_t* to, float scale, DataType /*type*/) {
    *reinterpret_cast<float*>(to) = scale;
  }
};

}  // namespace everkernel::detail
