// Weights as e2m1 * e4m3 * scale, with an e4m3 for each row and block of 16 columns: NVIDIA's NVFP4. Checkpoints have
// one fp32 scale for a whole tensor. Here each row and 128 columns repeat it, since a matrix may join several tensors.
#pragma once

#include <kernels/gemm/formats/fp8.hpp>
#include <kernels/gemm/formats/mxfp4.hpp>

namespace everkernel::detail {

/// Gives the group's largest block the largest e4m3, and each block's largest weight about the largest code.
class QuantizeNvfp4 {
 public:
  float scale = not_a_number();
  int zero = 0;
  std::uint64_t blocks = 0;  ///< Their e4m3, the first in the lowest byte.

  template <class Source>
  EVERKERNEL_PORTABLE QuantizeNvfp4(const Source& source, const Group& group) {
    const Extremes extremes(source, group);
    if (!extremes.finite) return;
    scale = at_least(at_least(extremes.high, -extremes.low) * (1.0F / (6 * 448)), 0x1p-100F);
    const float inverse = 1 / (6 * scale);
    EVERKERNEL_KEEP_LOOP
    for (int begin = group.begin; begin < group.end; begin += kBlockSide) {
      const Extremes block(source, {group.row, begin, smaller(begin + kBlockSide, group.end)});
      const auto code = static_cast<std::uint64_t>(e4m3_code(at_least(block.high, -block.low) * inverse) & 0x7F);
      blocks |= code << shift_of(begin);
    }
  }

  template <class Source>
  EVERKERNEL_PORTABLE int code(const Source& source, int row, int column) const {
    const float block = e4m3_value(static_cast<std::uint8_t>(blocks >> shift_of(column)));
    return block == 0 ? 0 : e2m1_code(source.number(row, column) * (1 / (block * scale)));
  }

 private:
  static EVERKERNEL_PORTABLE unsigned shift_of(unsigned column) { return column % 128 / kBlockSide * 8; }
};

/// Its codes lie as INT4's do, and its scales as FP8's. In the place of a zero, a group has the e4m3 of its 8 blocks.
struct Nvfp4Format : Int4Format {
  static constexpr Quantization kKind = Quantization::nvfp4;
  static constexpr const char* kName = "nvfp4";
  static constexpr int kScaleBytes = 4;
  static constexpr int kZeroBytes = kUnitColumns / kBlockSide;
  static constexpr int kLeastGroup = 128;
  static constexpr const char* kType = "Nvfp4Format";
  using Quantizer = QuantizeNvfp4;

  template <class T>
  static EVERKERNEL_PORTABLE float weight(const std::uint8_t* codes, std::size_t index, const std::uint8_t* scale,
                                          const std::uint8_t* blocks) {
    // An index counts half bytes through whole units. The block follows from it as in code_index.
    constexpr int kUnitNibbles = kBlockSide * (kUnitColumns + 2 * (kScaleBytes + kZeroBytes));
    const std::size_t within = index % kUnitNibbles;
    const float block = e4m3_value(blocks[within / 1024 * 4 + within % 32 / 8]);
    return e2m1_value(load_code(codes, index)) * block * *reinterpret_cast<const float*>(scale);
  }

  static EVERKERNEL_PORTABLE void store_scale(std::uint8_t* to, float scale, DataType type) {
    Fp8Format::store_scale(to, scale, type);
  }
};

}  // namespace everkernel::detail
