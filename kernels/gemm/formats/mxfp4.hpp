// Weights as e2m1 * scale, with a power of two as the scale of each row and 32 columns: the OCP's MXFP4.
#pragma once

#include <kernels/gemm/formats/int4.hpp>

namespace everkernel::detail {

/// 0, 0.5, 1, 1.5, 2, 3, 4 and 6, then the same with a minus.
EVERKERNEL_PORTABLE float e2m1_value(int code) {
  Fp16 half;
  half.bits = static_cast<std::uint16_t>((code & 8) << 12 | (code & 7) << 9);
  return static_cast<float>(half) * 0x1p14F;
}

/// Rounds to nearest, ties to even.
EVERKERNEL_PORTABLE int e2m1_code(float value) {
  const float size = value < 0 ? -value : value;
  const auto one_if = [](bool above) { return above ? 1 : 0; };
  return (value < 0 ? 8 : 0) + one_if(size > 0.25F) + one_if(size >= 0.75F) + one_if(size > 1.25F) +
         one_if(size >= 1.75F) + one_if(size > 2.5F) + one_if(size >= 3.5F) + one_if(size > 5);
}

/// 2^(exponent - 127), but zero for 0 and infinity for 255.
EVERKERNEL_PORTABLE float e8m0_value(int exponent) {
  Bf16 value;
  value.bits = static_cast<std::uint16_t>(exponent << 7);
  return static_cast<float>(value);
}

/// Takes the smallest scale that clips nothing.
class QuantizeMxfp4 {
 public:
  float scale = not_a_number();
  int zero = 0;

  template <class Source>
  EVERKERNEL_PORTABLE QuantizeMxfp4(const Source& source, const Group& group) {
    const Extremes extremes(source, group);
    if (!extremes.finite) return;
    const float largest = at_least(at_least(extremes.high, -extremes.low), 0x1p-100F);
    int exponent = (Bf16(largest).bits >> 7) - 2;
    if (largest > 6 * e8m0_value(exponent)) ++exponent;
    scale = e8m0_value(exponent);
    inverse_ = e8m0_value(254 - exponent);
  }

  template <class Source>
  EVERKERNEL_PORTABLE int code(const Source& source, int row, int column) const {
    return inverse_ == 0 ? 0 : e2m1_code(source.number(row, column) * inverse_);
  }

 private:
  float inverse_ = 0;
};

/// Its codes lie as INT4's do.
struct Mxfp4Format : Int4Format {
  static constexpr Quantization kKind = Quantization::mxfp4;
  static constexpr const char* kName = "mxfp4";
  static constexpr int kScaleBytes = 1;
  static constexpr int kZeroBytes = 0;
  static constexpr int kMostGroup = 32;
  static constexpr const char* kType = "Mxfp4Format";
  using Quantizer = QuantizeMxfp4;

  template <class T>
  static EVERKERNEL_PORTABLE float weight(const std::uint8_t* codes, std::size_t index, const std::uint8_t* scale,
                                          const std::uint8_t* /*zero*/) {
    return e2m1_value(load_code(codes, index)) * e8m0_value(*scale);
  }

  static EVERKERNEL_PORTABLE void store_scale(std::uint8_t* to, float scale, DataType /*type*/) {
    *to = static_cast<std::uint8_t>(Bf16(scale).bits >> 7);
  }
};

}  // namespace everkernel::detail
