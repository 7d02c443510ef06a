#include "kernels/gemm/pack.hpp"

#include <fmt/core.h>

#include <optional>
#include <string>
#include <type_traits>

#include "kernels/built_in.hpp"
#include "kernels/gemm/layout.hpp"
#include "kernels/gemm/pack_groups.hpp"

namespace everkernel {
namespace detail {
namespace {

constexpr const char* kHeader = "kernels/gemm/pack.cuh";

void pack_on_cpu(const PackArguments& given, Tile tile) {
  const PackArguments arguments = given;
  const auto [begin, end] = tile.share(arguments.rows);
  for (auto row = static_cast<int>(begin); row < static_cast<int>(end); ++row) {
    for (int column = 0; column < arguments.layout.padded_columns(); column += 2) pack_pair(arguments, row, column);
  }
}

template <class Coder>
TaskType<PackArguments> pack_groups_type(const std::string& coder) {
  const auto on_cpu = [](const PackArguments& given, Tile tile) {
    const PackArguments arguments = given;
    const auto [begin, end] = tile.share(std::size_t{1} * arguments.rows * groups_in_row(arguments.layout));
    for (std::size_t item = begin; item < end; ++item) pack_groups<Coder>(arguments, item);
  };
  const std::string name = fmt::format("everkernel::detail::{}<everkernel::detail::{}>", coder, Coder::Format::kType);
  return built_in<PackArguments>(kHeader, {.name = "PackGroups", .parameters = {name}, .cpu = on_cpu});
}

TaskType<PackArguments> pack_type(Quantization quantization, bool from_codes) {
  std::optional<TaskType<PackArguments>> type;
  visit_format(quantization, [&]<class Format>(Format) {
    if constexpr (std::is_same_v<Format, DenseFormat>) {
      type = built_in<PackArguments>(kHeader, {.name = "Pack", .cpu = pack_on_cpu});
    } else if (from_codes) {
      type = pack_groups_type<CopyCodes<Format>>("CopyCodes");
    } else {
      type = pack_groups_type<RoundNumbers<Format>>("RoundNumbers");
    }
  });
  return type.value();
}

}  // namespace

Task pack_rows(const PackedMatrix& matrix, const PackSource& source, int first_row) {
  const PackedLayout layout = layout_of(matrix);
  require_range("The first row to pack", first_row, 0, matrix.rows);
  require_range("The number of rows to pack", source.rows, 0, matrix.rows - first_row);
  const bool from_codes = !source.scales.empty() && layout.sizes().scale_bytes > 0;
  const std::size_t rows = source.rows;
  const std::size_t bits = from_codes ? layout.code_bits() : 8 * size_of(source.values.type);
  const std::size_t groups = from_codes ? rows * ceil_div(matrix.columns, layout.group) : 0;
  return pack_type(matrix.quantization, from_codes)(
      {.source = exactly("The source of pack", source.values.data, rows * matrix.columns * bits / 8, (bits + 7) / 8),
       .scales = exactly("The scales to pack", source.scales, groups, 4),
       .zeros = exactly("The zeros to pack", source.zeros, groups * layout.sizes().zero_bytes, 1),
       .order = exactly("The order to pack in", source.order, source.order.empty() ? 0 : matrix.columns, 4),
       .packed = matrix.data.slice(0, layout.bytes()),
       .layout = layout,
       .first_row = first_row,
       .rows = source.rows,
       .arrangement = source.arrangement,
       .source_type = source.values.type,
       .packed_type = matrix.type});
}

}  // namespace detail

Task pack(const PackedMatrix& matrix, const Numbers<const void>& source, int first_row) {
  const std::size_t row_bytes = detail::layout_of(matrix).columns * size_of(source.type);
  detail::require_rule(matrix.storage == Storage::plain,
                       "A matrix for which compression was asked cannot be written. Pack a new one.");
  detail::require_range("The first row to pack", first_row, 0, matrix.rows);
  const std::size_t rows = source.data.bytes() / row_bytes;
  if (source.data.bytes() % row_bytes != 0 || rows > static_cast<std::size_t>(matrix.rows - first_row)) {
    throw InvalidArgument(fmt::format("The source of pack has {} bytes, but must be up to {} whole rows of {} bytes.",
                                      source.data.bytes(), matrix.rows - first_row, row_bytes));
  }
  return detail::pack_rows(matrix, {source, static_cast<int>(rows)}, first_row);
}

}  // namespace everkernel
