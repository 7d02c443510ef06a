#include "kernels/gemm/cpu.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>
#include <span>
#include <vector>

#include "kernels/built_in.hpp"
#include "kernels/gemm/formats/compressed.hpp"
#include "kernels/gemm/layout.hpp"

namespace everkernel::detail {
namespace {

template <class Index>
std::vector<float> read_row(DataType type, const void* input, std::size_t columns, Index index) {
  std::vector<float> values(columns);
  with_type(type, [&]<class T>(T) {
    for (std::size_t i = 0; i < columns; ++i) values[i] = static_cast<float>(static_cast<const T*>(input)[index(i)]);
  });
  return values;
}

// A row must have the same bits however many there are, so every path sums its squares in one order: by strips, then
// the strips of 128 columns, then those sums.
constexpr int kSummedStrips = 8;

float strip_square(std::span<const float> values, std::size_t columns) {
  return std::inner_product(values.begin(), values.end(), values.begin(), 0.0F) / static_cast<float>(columns);
}

template <class Part>
float sum_in_groups(int parts, int group, Part part) {
  float total = 0;
  for (int first = 0; first < parts; first += group) {
    float sum = 0;
    for (int i = first; i < std::min(first + group, parts); ++i) sum += part(i);
    total += sum;
  }
  return total;
}

float mean_square(std::span<const float> values) {
  const auto columns = static_cast<int>(values.size());
  return sum_in_groups(ceil_div(columns, kBlockSide), kSummedStrips, [&](int strip) {
    const int first = strip * kBlockSide;
    return strip_square(values.subspan(first, std::min(kBlockSide, columns - first)), columns);
  });
}

float norm_scale(float mean_square, float epsilon) { return 1 / std::sqrt(mean_square + epsilon); }

/// Applies the gains, and the scale unless that comes late. Returns the mean square from before.
float normalise(std::vector<float>& values, const float* gains, float epsilon, DataType weights) {
  const float square = mean_square(values), scale = scales_late(weights) ? 1 : norm_scale(square, epsilon);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = values[i] * scale * gains[i];
  return square;
}

struct InputRow {
  std::vector<float> values;  ///< Rounded to the weights' type, and padded.
  float late_scale = 1;
};

InputRow input_row(const GemmTypes& types, const CpuGemm& gemm, std::size_t row) {
  const GemmShape& shape = gemm.shape;
  const std::size_t columns = types.layout.columns;
  InputRow input{read_row(types.input, gemm.input, columns, [&](std::size_t column) {
    return gemm.tiled_input ? tiled_index(row, column, shape.rows) : row * columns + column;
  })};
  if (gemm.norm != nullptr) {
    const float square = normalise(input.values, gemm.norm, shape.norm_epsilon, types.weights);
    if (scales_late(types.weights)) input.late_scale = norm_scale(square, shape.norm_epsilon);
  } else if (shape.square_parts > 0) {
    const float* squares = squares_in(static_cast<const Bf16*>(gemm.input), shape.rows, types.layout.columns) + row;
    const int group = kSummedStrips * kBlockSide / square_part_columns(shape.rows);
    const auto part = [&](std::size_t index) { return squares[index * square_pitch(shape.rows)]; };
    input.late_scale = norm_scale(sum_in_groups(shape.square_parts, group, part), shape.norm_epsilon);
  }
  with_type(types.weights, [&]<class T>(T) {
    for (float& value : input.values) value = static_cast<float>(T(value));
  });
  input.values.resize(types.layout.padded_columns());
  return input;
}

std::array<float, kBlockSide> multiply(const std::vector<float>& strip, const InputRow& row) {
  const std::vector<float>& input = row.values;
  // Sums that do not wait for each other let the compiler vectorise.
  constexpr std::size_t kRun = 32;
  std::array<float, kBlockSide> sums{};
  const float* weights = strip.data();
  for (float& sum : sums) {
    std::array<float, kRun> products{};
    for (const float* values = input.data(); values != input.data() + input.size(); values += kRun, weights += kRun) {
      for (std::size_t i = 0; i < kRun; ++i) products[i] += weights[i] * values[i];
    }
    sum = std::accumulate(products.begin(), products.end(), 0.0F) * row.late_scale;
  }
  return sums;
}

/// A strip's weights as rows of floats.
template <class T, class Format>
void unpack(const PackedLayout& layout, const std::uint8_t* strip, float* __restrict weights) {
  const PackedLayout plain{kBlockSide, layout.columns, false, layout.quantization, layout.group};
  const int columns = plain.padded_columns();
  const int run = smaller(layout.group, Format::kUnitColumns);
  for (int row = 0; row < kBlockSide; ++row) {
    for (int first = 0; first < columns; first += run) {
      const unsigned begin = first % Format::kUnitColumns;
      const std::size_t unit = plain.index<Format>(row, first) - Format::code_index(row, begin);
      const std::uint8_t* scale = strip + plain.scale_offset<Format>(row, first);
      const std::uint8_t* zero = strip + plain.zero_offset<Format>(row, first);
      for (unsigned column = begin; column < begin + run; column += Format::kNeighbours) {
        const std::size_t index = unit + Format::code_index(row, column);
        for (int i = 0; i < Format::kNeighbours; ++i)
          *weights++ = Format::template weight<T>(strip, index + i, scale, zero);
      }
    }
  }
}

template <class T>
void unpack(const PackedLayout& layout, const std::uint8_t* strip, std::vector<float>& weights) {
  visit_format(layout.quantization, [&]<class Format>(Format) { unpack<T, Format>(layout, strip, weights.data()); });
}

/// The words of a compressed unit's high bytes, in the order of its low ones.
void find_high_bytes(const std::uint8_t* matrix, const std::uint8_t* unit, std::uint32_t* __restrict high) {
  constexpr std::size_t kPlaneWords = CompressedFormat::kPlaneBytes / 4;
  UnitNotes notes;
  std::memcpy(&notes, unit + CompressedFormat::kUnitBytes - sizeof(notes), sizeof(notes));
  if (notes.has_record != 0) {
    const std::size_t place = notes.exceptions[1] | std::size_t{notes.exceptions[2]} << 16;
    std::memcpy(high, matrix + place * 16, CompressedFormat::kRecordBytes);
    return;
  }
  const std::uint32_t* nibbles = reinterpret_cast<const std::uint32_t*>(unit) + 2 * kPlaneWords;
  for (std::size_t row = 0; row < 8; ++row) {
    const std::uint32_t upper = (notes.base + notes.offsets[row] % 16) * 0x01010101U;
    const std::uint32_t lower = (notes.base + notes.offsets[row] / 16) * 0x01010101U;
    for (std::size_t word = 16 * row; word < 16 * row + 16; ++word) {
      high[word] = (nibbles[word] & 0x87878787) + upper;
      high[kPlaneWords + word] = ((nibbles[word] << 4 | nibbles[word] >> 28) & 0x87878787) + lower;
    }
  }
  for (const std::uint16_t entry : notes.exceptions) {
    const auto eights = static_cast<std::uint32_t>(static_cast<std::int16_t>(entry) >> 10);
    high[(entry >> 7 & 1) * kPlaneWords + (entry & 31) * 4 + (entry >> 5 & 3)] += eights * 8 << (entry >> 8 & 3) * 8;
  }
}

/// As `unpack`, for one strip of a compressed matrix.
void unpack_compressed(const PackedLayout& layout, const std::uint8_t* matrix, std::size_t strip, float* weights) {
  constexpr std::size_t kColumns = CompressedFormat::kUnitColumns, kWeights = kBlockSide * kColumns;
  const std::size_t units = layout.units();
  std::uint32_t high_words[kWeights / 4];
  const auto* high = reinterpret_cast<const std::uint8_t*>(high_words);
  std::uint32_t bits[kWeights];
  for (std::size_t unit = 0; unit < units; ++unit) {
    const std::uint8_t* low = matrix + (strip * units + unit) * CompressedFormat::kUnitBytes;
    find_high_bytes(matrix, low, high_words);
    for (std::size_t i = 0; i < kWeights; ++i) bits[i] = static_cast<std::uint32_t>(high[i] << 8 | low[i]) << 16;
    // Each of a row's four lanes has two of every 8 columns.
    for (std::size_t row = 0; row < kBlockSide; ++row) {
      float* to = weights + (row * units + unit) * kColumns;
      for (std::size_t lane = 0; lane < 4; ++lane) {
        const std::uint32_t* from = bits + row * kColumns + lane * 16;
        for (std::size_t pair = 0; pair < 8; ++pair) std::memcpy(to + 8 * pair + 2 * lane, from + 2 * pair, 8);
      }
    }
  }
}

float activate(Activation activation, float value) {
  if (activation == Activation::none) return value;
  if (activation == Activation::silu) return value / (1 + std::exp(-value));
  return value * (1 + std::tanh(0.79788456F * (value + 0.044715F * value * value * value))) / 2;
}

/// The strips of a part come in order.
void write_normed(const CpuGemm& gemm, std::size_t row, std::size_t strip,
                  const std::array<float, kBlockSide>& values) {
  const GemmShape& shape = gemm.shape;
  auto* normed = static_cast<Bf16*>(gemm.normed);
  for (std::size_t i = 0, column = strip * kBlockSide; i < kBlockSide; ++i, ++column) {
    normed[tiled_index(row, column, shape.rows)] = Bf16(values[i] * gemm.next_norm[column]);
  }
  const std::size_t part_strips = square_part_columns(shape.rows) / kBlockSide;
  float& part = squares_in(normed, shape.rows, shape.outputs)[strip / part_strips * square_pitch(shape.rows) + row];
  part = (strip % part_strips == 0 ? 0 : part) + strip_square(values, shape.outputs);
}

void finish(const CpuGemm& gemm, std::size_t row, std::size_t strip, std::array<float, kBlockSide> sums) {
  const GemmShape& shape = gemm.shape;
  const std::size_t outputs = shape.outputs;
  const std::size_t width = shape.gated ? 8 : kBlockSide;
  const auto bias = [&](std::size_t index) { return gemm.bias == nullptr ? 0.0F : gemm.bias[index]; };
  for (std::size_t i = 0, column = strip * width; i < width && column < outputs; ++i, ++column) {
    float value = activate(shape.activation, sums[i] + bias(column));
    if (shape.gated) value *= sums[i + 8] + bias(outputs + column);
    if (gemm.residual != nullptr) value += gemm.residual[row * outputs + column];
    const std::size_t index =
        shape.delivery == Delivery::tiled ? tiled_index(row, column, shape.rows) : row * outputs + column;
    with_type(shape.output_type, [&]<class T>(T) { static_cast<T*>(gemm.output)[index] = T(value); });
    sums[i] = value;
  }
  if (gemm.normed != nullptr) write_normed(gemm, row, strip, sums);
}

}  // namespace

void gemm_on_cpu(const GemmTypes& types, const CpuGemm& gemm, Tile tile) {
  const std::size_t together = gemm.normed != nullptr ? square_part_columns(gemm.shape.rows) / kBlockSide : 1;
  const Range groups = tile.share((gemm.shape.strips + together - 1) / together);
  const std::size_t begin = groups.begin * together,
                    end = std::min<std::size_t>(groups.end * together, gemm.shape.strips);
  std::vector<float> weights(std::size_t{kBlockSide} * types.layout.padded_columns());
  // So many rows of input stay in the processor's cache.
  constexpr int kBatch = 64;
  for (int first = 0; first < gemm.rows && begin < end; first += kBatch) {
    std::vector<InputRow> inputs(std::min(kBatch, gemm.rows - first));
    for (std::size_t i = 0; i < inputs.size(); ++i) inputs[i] = input_row(types, gemm, first + i);
    for (std::size_t strip = begin; strip < end; ++strip) {
      if (gemm.compressed) {
        unpack_compressed(types.layout, gemm.weights, strip, weights.data());
      } else {
        const std::uint8_t* packed = gemm.weights + strip * types.layout.strip_bytes();
        with_type(types.weights, [&]<class T>(T) { unpack<T>(types.layout, packed, weights); });
      }
      for (std::size_t i = 0; i < inputs.size(); ++i) {
        finish(gemm, first + i, strip, multiply(weights, inputs[i]));
      }
    }
  }
}

void tile_rows_on_cpu(DataType input, DataType weights, const TilingArguments& arguments, Tile tile) {
  const std::size_t columns = arguments.columns;
  const auto [begin, end] = tile.share(GemmShape{arguments.rows}.live_rows(arguments.live_rows));
  for (std::size_t row = begin; row < end; ++row) {
    std::vector<float> values =
        read_row(input, arguments.input.data(), columns, [&](std::size_t column) { return row * columns + column; });
    if (!arguments.norm.empty()) {
      const float square = normalise(values, arguments.norm.data(), arguments.norm_epsilon, weights);
      if (scales_late(weights)) {
        squares_in(arguments.tiled.as<Bf16>(), arguments.rows, arguments.padded_columns)[row] = square;
      }
    }
    values.resize(arguments.padded_columns);
    with_type(weights, [&]<class T>(T) {
      for (std::size_t i = 0; i < values.size(); ++i)
        arguments.tiled.as<T>()[tiled_index(row, i, arguments.rows)] = T(values[i]);
    });
  }
}

}  // namespace everkernel::detail
