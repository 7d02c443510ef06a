// Weights as (code - zero) * scale, with a zero from 0 to 16 and a 16-bit scale for each row and group of columns.
#pragma once

#include <kernels/gemm/formats/group.hpp>

namespace everkernel::detail {

/// Spreads the codes over the group's range, and narrows that where finer steps gain more than clipping loses.
class QuantizeInt4 {
 public:
  float scale = not_a_number();
  int zero = 0;

  template <class Source>
  EVERKERNEL_PORTABLE QuantizeInt4(const Source& source, const Group& group) {
    const Extremes extremes(source, group);
    if (!extremes.finite) return;
    const float widest = at_least((extremes.high - extremes.low) * (1.0F / 15), 0x1p-100F);
    zero = code_at(steps(-extremes.low, 1 / widest));

    float inverses[kTrials];
    int errors[kTrials];
    for (int i = 0; i < kTrials; ++i) {
      inverses[i] = 1 / trial_scale(source.packed_type, widest, i);
      errors[i] = 0;
    }
    EVERKERNEL_KEEP_LOOP
    for (int column = group.begin; column < group.end; ++column) {
      const float value = source.number(group.row, column);
      for (int i = 0; i < kTrials; ++i) {
        const float exact = steps(value, inverses[i]), miss = exact - static_cast<float>(code_at(exact) - zero);
        errors[i] += static_cast<int>(miss * miss * 0x1p14F);
      }
    }
    float least = 0;
    for (int i = 0; i < kTrials; ++i) {
      const float trial = trial_scale(source.packed_type, widest, i), ratio = trial * inverses[0];
      const float error = static_cast<float>(errors[i]) * ratio * ratio;
      if (i > 0 && !(error < least)) continue;
      least = error;
      scale = trial;
      inverse_ = inverses[i];
    }
  }

  template <class Source>
  EVERKERNEL_PORTABLE int code(const Source& source, int row, int column) const {
    return inverse_ == 0 ? 0 : code_at(steps(source.number(row, column), inverse_));
  }

 private:
  static constexpr int kTrials = 8;

  /// 41/40 of the scale that spans the range, then 40/40, and so on; each as it would be stored.
  static EVERKERNEL_PORTABLE float trial_scale(DataType type, float widest, int trial) {
    const float wanted = widest * (static_cast<float>(41 - trial) / 40);
    if (type == DataType::bf16) return static_cast<float>(Bf16(wanted));
    return static_cast<float>(Fp16(at_least(wanted, 0x1p-24F)));
  }

  /// The limit is never reached. It keeps the product from being fused with a sum.
  static EVERKERNEL_PORTABLE float steps(float value, float inverse) { return at_least(value * inverse, -64); }

  EVERKERNEL_PORTABLE int code_at(float steps) const {
    const float above = at_least(steps + (static_cast<float>(zero) + 0.5F), 0);
    return static_cast<int>(above < 15 ? above : 15);
  }

  float inverse_ = 0;
};

/// Every 512 bytes of codes give each lane of a warp its part of four blocks. A word holds the low halves of a
/// fragment's four registers, then the high halves. A byte's low nibble comes first.
struct Int4Format {
  static constexpr Quantization kKind = Quantization::int4;
  static constexpr const char* kName = "int4";
  static constexpr int kCodeBits = 4;
  static constexpr int kUnitColumns = 128;
  static constexpr int kNeighbours = 1;
  static constexpr int kScaleBytes = 2;
  static constexpr int kZeroBytes = 1;
  static constexpr int kLeastGroup = 32;
  static constexpr int kMostGroup = 128;
  static constexpr const char* kType = "Int4Format";
  using Quantizer = QuantizeInt4;

  static EVERKERNEL_PORTABLE constexpr unsigned code_index(unsigned row, unsigned column) {
    const unsigned block = column / kBlockSide;
    const unsigned at = fragment_index(row, column % kBlockSide);
    return block / 4 * 1024 + at / 8 * 32 + block % 4 * 8 + at % 2 * 4 + at % 8 / 2;
  }

  template <class T>
  static EVERKERNEL_PORTABLE float weight(const std::uint8_t* codes, std::size_t index, const std::uint8_t* scale,
                                          const std::uint8_t* zero) {
    return static_cast<float>(load_code(codes, index) - *zero) * static_cast<float>(*reinterpret_cast<const T*>(scale));
  }

  static EVERKERNEL_PORTABLE int load_code(const std::uint8_t* codes, std::size_t index) {
    return codes[index / 2] >> index % 2 * 4 & 15;
  }

  static EVERKERNEL_PORTABLE bool is_nan(int /*code*/) { return false; }

  static EVERKERNEL_PORTABLE void store_code(std::uint8_t* codes, std::size_t index, int code) {
    const int shift = index % 2 * 4;
    codes[index / 2] = (codes[index / 2] & ~(15 << shift)) | code << shift;
  }

  static EVERKERNEL_PORTABLE void store_scale(std::uint8_t* to, float scale, DataType type) {
    *reinterpret_cast<std::uint16_t*>(to) = type == DataType::bf16 ? Bf16(scale).bits : Fp16(scale).bits;
  }
};

}  // namespace everkernel::detail
