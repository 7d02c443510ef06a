#include "kernels/gemm/layout.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <string>
#include <vector>

#include "kernels/built_in.hpp"
#include "kernels/gemm/compress.hpp"
#include "kernels/gemm/compressed_word.hpp"

namespace everkernel {
namespace detail {
namespace {

// So that an index into 32 rows of input or output fits an int.
constexpr int kMaxSide = 1 << 25;

PackedLayout shape_of(const PackedMatrix& matrix) {
  require_range("PackedMatrix::rows", matrix.rows, 1, kMaxSide);
  require_range("PackedMatrix::columns", matrix.columns, 8, kMaxSide);
  const FormatSizes sizes = require_format("PackedMatrix::quantization", matrix.quantization);
  const int least_group = sizes.least_group;
  if (matrix.columns % 8 != 0) {
    throw InvalidArgument(fmt::format("PackedMatrix::columns is {}, but must be a multiple of 8.", matrix.columns));
  }
  const int group = least_group < sizes.most_group ? matrix.group : least_group;
  if (group < least_group || 128 % group != 0) {
    throw InvalidArgument(
        fmt::format("PackedMatrix::group is {}, but must be a power of two from {} to 128.", group, least_group));
  }
  return {matrix.rows, matrix.columns, matrix.gated, matrix.quantization, group};
}

template <class... Formats>
std::vector<std::string> format_names(FormatList<Formats...> /*list*/) {
  std::vector<std::string> names(sizeof...(Formats));
  ((names.at(static_cast<std::size_t>(Formats::kKind)) = Formats::kName), ...);
  return names;
}

}  // namespace

FormatSizes require_format(std::string_view what, Quantization kind) {
  const FormatSizes sizes = format_sizes(kind);
  if (sizes.code_bits > 0) return sizes;
  throw InvalidArgument(fmt::format("{} is {}, which is no format of weights. There are {}.", what,
                                    static_cast<int>(kind), fmt::join(quantization_names(), ", ")));
}

PackedLayout layout_of(const PackedMatrix& matrix) {
  const PackedLayout layout = shape_of(matrix);
  require_range("PackedMatrix::storage", static_cast<int>(matrix.storage), 0, static_cast<int>(Storage::kept_plain));
  require_rule(
      matrix.storage == Storage::plain || is_compressed_by(Compression::automatic, matrix.type, matrix.quantization),
      "PackedMatrix::storage must be plain, unless the matrix is bf16 and not quantised.");
  require_bytes("PackedMatrix::data", matrix.data,
                matrix.storage == Storage::compressed ? compressed_bytes(matrix, 0) : layout.bytes(), 16);
  if (matrix.type == DataType::fp32) throw InvalidArgument("PackedMatrix::type must be bf16 or fp16.");
  if (matrix.gated && matrix.rows % kBlockSide != 0) {
    throw InvalidArgument(
        fmt::format("PackedMatrix::rows is {}, but a gated matrix needs a multiple of 16.", matrix.rows));
  }
  return layout;
}

Bf16 compressed_weight_at(const PackedLayout& layout, const void* compressed, int row, int column) {
  const CompressedWord word(compressed, layout.units(), layout.place_of(row), column / kBlockSide * 4 + column % 8 / 2);
  return word.weights(compressed).values[column / 8 % 2 * 2 + column % 2];
}

}  // namespace detail

std::vector<std::string> quantization_names() { return detail::format_names(detail::WeightFormats{}); }

std::size_t packed_bytes(const PackedMatrix& matrix) { return detail::shape_of(matrix).bytes(); }

}  // namespace everkernel
