// Weights in the matrix's own 16-bit type.
#pragma once

#include <kernels/gemm/formats/group.hpp>

namespace everkernel::detail {

/// A unit is squares of 8 x 8 that ldmatrix and wgmma can read: those of the upper 8 rows, then those of the lower.
struct DenseFormat {
  static constexpr Quantization kKind = Quantization::none;
  static constexpr const char* kName = "none";
  static constexpr int kCodeBits = 16;
  static constexpr int kUnitColumns = 64;
  static constexpr int kNeighbours = 8;
  static constexpr int kScaleBytes = 0;
  static constexpr int kZeroBytes = 0;
  static constexpr int kLeastGroup = 128;
  static constexpr int kMostGroup = 128;

  static EVERKERNEL_PORTABLE constexpr unsigned code_index(unsigned row, unsigned column) {
    return row / 8 * 512 + column / 8 * 64 + row % 8 * 8 + column % 8;
  }

  template <class T>
  static EVERKERNEL_PORTABLE float weight(const std::uint8_t* codes, std::size_t index, const std::uint8_t* /*scale*/,
                                          const std::uint8_t* /*zero*/) {
    return static_cast<float>(reinterpret_cast<const T*>(codes)[index]);
  }
};

}  // namespace everkernel::detail
