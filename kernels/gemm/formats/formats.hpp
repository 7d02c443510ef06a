// The formats of packed weights. Each is a type in a file of its own, which says:
//
//   kKind, kName              its Quantization, and that enumerator's name
//   kCodeBits, kUnitColumns   the codes of a unit, which has 16 rows
//   kNeighbours               so many columns in a row have their codes side by side
//   kScaleBytes, kZeroBytes   what follows the codes, for each row and group of columns. A zero of more than one
//                             byte is the scales of the group's blocks, which its Quantizer has as `blocks`
//   kLeastGroup, kMostGroup   a group has a power of two of columns between these, and at most 128
//   code_index, weight        where a weight's code is in its unit, and what it stands for
//
// One with scales also has its own name as kType, a Quantizer, load_code, is_nan, store_code and store_scale.
// format.cuh unpacks on the device. Compressed weights are dense ones in another storage: see compressed.hpp.
#pragma once

#include <kernels/gemm/formats/dense.hpp>
#include <kernels/gemm/formats/fp8.hpp>
#include <kernels/gemm/formats/int4.hpp>
#include <kernels/gemm/formats/mxfp4.hpp>
#include <kernels/gemm/formats/nvfp4.hpp>

namespace everkernel::detail {

template <class... Formats>
struct FormatList {};

/// In the order of Quantization.
using WeightFormats = FormatList<DenseFormat, Int4Format, Fp8Format, Mxfp4Format, Nvfp4Format>;

/// A format's constants, for code that learns the format at run time.
struct FormatSizes {
  int code_bits;
  int unit_columns;
  int scale_bytes;
  int zero_bytes;
  int least_group;
  int most_group;
};

/// All zero for a kind that has no format.
EVERKERNEL_PORTABLE constexpr FormatSizes format_sizes(Quantization /*kind*/, FormatList<> /*none*/) { return {}; }

template <class Format, class... Others>
EVERKERNEL_PORTABLE constexpr FormatSizes format_sizes(Quantization kind, FormatList<Format, Others...> /*list*/) {
  if (kind != Format::kKind) return format_sizes(kind, FormatList<Others...>{});
  return {Format::kCodeBits,  Format::kUnitColumns, Format::kScaleBytes,
          Format::kZeroBytes, Format::kLeastGroup,  Format::kMostGroup};
}

EVERKERNEL_PORTABLE constexpr FormatSizes format_sizes(Quantization kind) {
  return format_sizes(kind, WeightFormats{});
}

}  // namespace everkernel::detail
