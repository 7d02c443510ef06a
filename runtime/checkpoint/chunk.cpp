#include "runtime/checkpoint/chunk.hpp"

#include <algorithm>
#include <cstring>

#include "runtime/step/arena.hpp"

namespace everkernel::detail {

std::vector<Chunk> Chunk::cut(const MatrixSource& source, std::size_t bytes) {
  const int rows = source.stored.rows;
  // AWQ has 8 rows in a word.
  const std::size_t eights = std::max<std::size_t>(bytes / Chunk(source, 0, 8).bytes(), 1);
  const auto most = static_cast<int>(std::min<std::size_t>(8 * eights, rows));
  std::vector<Chunk> chunks;
  for (int row = 0; row < rows; row += most) chunks.push_back({source, row, std::min(most, rows - row)});
  return chunks;
}

bool Chunk::is_expanded() const {
  return source_->update || (source_->stored.quantization != Quantization::none && !source_->keeps_codes);
}

std::size_t Chunk::value_bits() const {
  if (source_->keeps_codes) return format_sizes(source_->stored.quantization).code_bits;
  return 8 * size_of(is_expanded() ? DataType::fp32 : source_->stored.type);
}

Chunk::Places Chunk::place(Span<void> staging) const {
  const StoredMatrix& matrix = source_->stored;
  const std::size_t rows = rows_;
  const std::size_t scales = source_->keeps_codes ? rows * ceil_div(matrix.columns, source_->group) : 0;
  Arena arena(staging);
  return {.values = arena.take(rows * matrix.columns * value_bits() / 8),
          .scales = arena.take<float>(scales),
          .zeros = arena.take<std::uint8_t>(scales * format_sizes(matrix.quantization).zero_bytes),
          .bytes = arena.used()};
}

// Every arrangement is a list of lines, each of which goes through all rows. The same part of each is copied.
void Chunk::copy_values(Span<void> to) const {
  const StoredMatrix& stored = source_->stored;
  const std::size_t columns_in_line = stored.arrangement == Arrangement::rows   ? stored.columns
                                      : stored.arrangement == Arrangement::gptq ? 8
                                                                                : 1;
  const auto bytes_of = [&](std::size_t rows) { return rows * columns_in_line * value_bits() / 8; };
  const std::size_t step = stored.row_step;
  const std::size_t part = bytes_of(rows_), whole = bytes_of(step * stored.rows);
  const std::size_t piece = step == 1 ? part : bytes_of(1);
  const char* from = stored.values->bytes.data() + stored.first_value * value_bits() / 8 + bytes_of(step * first_row_);
  for (std::size_t line = 0; line < stored.columns / columns_in_line; ++line) {
    for (std::size_t at = 0; at < part; at += piece) {
      std::memcpy(static_cast<char*>(to.data()) + line * part + at, from + line * whole + step * at, piece);
    }
  }
}

void Chunk::copy_scales(const Places& to) const {
  const StoredMatrix& stored = source_->stored;
  const int step = source_->group;
  std::size_t at = 0;
  for (int row = first_row_; row < first_row_ + rows_; ++row) {
    for (int column = 0; column < stored.columns; column += step, ++at) {
      const int group = stored.groups[source_->order.empty() ? column : source_->order[column]];
      to.scales.data()[at] = stored.scale(row, group);
      if (stored.block_scales != nullptr) {
        for (int block = 0; block < Nvfp4Format::kZeroBytes; ++block) {
          to.zeros.data()[at * Nvfp4Format::kZeroBytes + block] = stored.block_scale(row, column + block * kBlockSide);
        }
      } else if (!to.zeros.empty()) {
        to.zeros.data()[at] = static_cast<std::uint8_t>(stored.zero(row, group));
      }
    }
  }
}

void Chunk::read(Span<void> staging) const {
  const Places places = place(staging);
  if (!is_expanded()) {
    copy_values(places.values);
    if (source_->keeps_codes) copy_scales(places);
    return;
  }
  float* to = places.values.as<float>().data();
  for (int row = first_row_; row < first_row_ + rows_; ++row) {
    for (int column = 0; column < source_->stored.columns; ++column) *to++ = source_->stored.weight(row, column);
  }
  if (source_->update) source_->update->apply({places.values.as<float>().data(), to}, first_row_);
}

Task Chunk::pack(Span<void> staging, const PackedMatrix& matrix, int first_row, Span<const std::int32_t> order) const {
  const Places places = place(staging);
  const StoredMatrix& stored = source_->stored;
  return pack_rows(matrix,
                   {.values = {places.values, is_expanded() ? DataType::fp32 : stored.type},
                    .rows = rows_,
                    .arrangement = is_expanded() ? Arrangement::rows : stored.arrangement,
                    .scales = places.scales,
                    .zeros = places.zeros,
                    .order = order},
                   first_row + first_row_);
}

}  // namespace everkernel::detail
