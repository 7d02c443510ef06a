#include <fmt/core.h>

#include "kernels/built_in.hpp"
#include "kernels/gemm/layout.hpp"
#include "kernels/gemm/pack_arguments.hpp"

namespace everkernel {
namespace detail {
namespace {

void pack_on_cpu(const PackArguments& given, Tile tile) {
  const PackArguments arguments = given;
  const auto [begin, end] = tile.share(arguments.rows);
  for (auto row = static_cast<int>(begin); row < static_cast<int>(end); ++row) {
    for (int column = 0; column < arguments.layout.padded_columns(); column += 2) pack_values(arguments, row, column);
  }
}

}  // namespace

}  // namespace detail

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
               .packed = matrix.data.slice(0, layout.bytes()),
               .layout = layout,
               .first_row = first_row,
               .rows = static_cast<int>(rows),
               .source_type = source.type,
               .packed_type = matrix.type});
}

}  // namespace everkernel
