#include <fmt/core.h>

#include "kernels/built_in.hpp"
#include "kernels/gemm/layout.hpp"

namespace everkernel {
namespace detail {
namespace {

// So that an index into 32 rows of input or output fits an int.
constexpr int kMaxSide = 1 << 25;

void pack_on_cpu(const PackArguments& given, Tile tile) {
  const PackArguments arguments = given;
  const auto [begin, end] = tile.share(arguments.rows);
  for (auto row = static_cast<int>(begin); row < static_cast<int>(end); ++row) {
    for (int column = 0; column < arguments.layout.padded_columns(); column += 2) pack_values(arguments, row, column);
  }
}

}  // namespace

PackedLayout layout_of(const PackedMatrix& matrix) {
  require_bytes("PackedMatrix::data", matrix.data, packed_bytes(matrix.rows, matrix.columns), 16);
  if (matrix.type == DataType::fp32) throw InvalidArgument("PackedMatrix::type must be bf16 or fp16.");
  if (matrix.gated && matrix.rows % kBlockSide != 0) {
    throw InvalidArgument(
        fmt::format("PackedMatrix::rows is {}, but a gated matrix needs a multiple of 16.", matrix.rows));
  }
  return {matrix.rows, matrix.columns, matrix.gated};
}

}  // namespace detail

std::size_t packed_bytes(int rows, int columns) {
  detail::require_range("PackedMatrix::rows", rows, 1, detail::kMaxSide);
  detail::require_range("PackedMatrix::columns", columns, 8, detail::kMaxSide);
  if (columns % 8 != 0) {
    throw InvalidArgument(fmt::format("PackedMatrix::columns is {}, but must be a multiple of 8.", columns));
  }
  const detail::PackedLayout layout{rows, columns, false};
  return std::size_t{detail::kBlockBytes} * layout.strips() * layout.blocks_per_strip();
}

Task pack(const PackedMatrix& matrix, const Numbers<const void>& source, int first_row) {
  const detail::PackedLayout layout = detail::layout_of(matrix);
  const std::size_t row_bytes = matrix.columns * size_of(source.type);
  detail::require_bytes("The source of pack", source.data, 0, size_of(source.type));
  detail::require_range("The first row to pack", first_row, 0, matrix.rows);
  const std::size_t rows = source.data.bytes() / row_bytes;
  if (source.data.bytes() % row_bytes != 0 || rows > static_cast<std::size_t>(matrix.rows - first_row)) {
    throw InvalidArgument(fmt::format("The source of pack has {} bytes, but must be up to {} whole rows of {} bytes.",
                                      source.data.bytes(), matrix.rows - first_row, row_bytes));
  }
  const auto type =
      detail::built_in<detail::PackArguments>("kernels/gemm/pack.cuh", {.name = "Pack", .cpu = detail::pack_on_cpu});
  return type({.source = source.data,
               .packed = matrix.data.slice(0, packed_bytes(matrix.rows, matrix.columns)),
               .layout = layout,
               .first_row = first_row,
               .rows = static_cast<int>(rows),
               .source_type = source.type,
               .packed_type = matrix.type});
}

}  // namespace everkernel
