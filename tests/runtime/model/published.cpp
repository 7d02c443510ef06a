#include "tests/runtime/model/published.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <random>
#include <vector>

#include "tests/support/numeric.hpp"

namespace everkernel::test {
namespace {

struct Grid {
  Grid(int height, int width) : rows(height), columns(width), cells(static_cast<std::size_t>(height) * width) {}

  double& at(int row, int column) { return cells[row * columns + column]; }

  Grid transposed() {
    Grid result(columns, rows);
    for (int i = 0; i < rows * columns; ++i) result.at(i % columns, i / columns) = cells[i];
    return result;
  }

  // Each 8 cells of a row become a word, whose nibble i is the cell order[i].
  Grid words(const std::array<int, 8>& order = {0, 1, 2, 3, 4, 5, 6, 7}) {
    Grid result(rows, (columns + 7) / 8);
    for (int i = 0; i < rows * result.columns * 8; ++i) {
      const int row = i / 8 / result.columns, word = i / 8 % result.columns, column = 8 * word + order[i % 8];
      if (column < columns) result.at(row, word) += std::ldexp(at(row, column), i % 8 * 4);
    }
    return result;
  }

  // Modulo the size of the type.
  [[nodiscard]] RawTensor integers(const std::string& dtype = "I32", std::size_t size = 4) const {
    RawTensor raw{dtype, {rows, columns}, {}};
    for (const double cell : cells) {
      const auto value = static_cast<std::int64_t>(cell);
      raw.bytes.append(reinterpret_cast<const char*>(&value), size);
    }
    return raw;
  }

  [[nodiscard]] RawTensor numbers(DataType type) const {
    return to_raw({{rows, columns}, {cells.begin(), cells.end()}, type});
  }

  int rows;
  int columns;
  Values cells;
};

double e4m3(int code) {
  const int exponent = code >> 3 & 15;
  return std::ldexp((code & 7) + (exponent > 0 ? 8 : 0), std::max(exponent, 1) - 10) * (code >= 128 ? -1 : 1);
}

Grid gptq_zeros(Grid zeros, Packing packing) {
  if (packing == Packing::gptq) {
    for (double& zero : zeros.cells) zero = std::fmod(zero + 15, 16);
  }
  Grid words = zeros.transposed().words();
  if (packing == Packing::gptq_borrowing) {
    for (double& word : words.cells) word -= 0x11111111;
  }
  return words;
}

/// The tensor's scale is a power of two, so that its inverse is exact too.
void quantize_to_nvfp4(TinyCheckpoint& checkpoint, const std::string& module, bool is_modelopt) {
  constexpr std::array kSizes{0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};
  StoredTensor& weight = checkpoint.tensors.at(module + ".weight");
  const int rows = weight.shape[0], columns = weight.shape[1];
  std::mt19937 engine(checkpoint.substitutes.size());
  const float scale = std::ldexp(1.0F, -12 - static_cast<int>(engine() % 3));
  Grid pairs(rows, columns / 2), blocks(rows, columns / 16);
  for (double& pair : pairs.cells) pair = engine() % 256;
  for (double& block : blocks.cells) block = engine() % 127;
  for (int i = 0; i < rows * columns; ++i) {
    const int code = static_cast<int>(pairs.cells[i / 2]) >> i % 2 * 4 & 15;
    const double size = kSizes[code % 8] * e4m3(static_cast<int>(blocks.cells[i / 16])) * scale;
    weight.values[i] = static_cast<float>(code < 8 ? size : -size);
  }
  auto& stored = checkpoint.substitutes[module + ".weight"] = {};
  stored[module + (is_modelopt ? ".weight" : ".weight_packed")] = pairs.integers("U8", 1);
  stored[module + ".weight_scale"] = blocks.integers("F8_E4M3", 1);
  stored[module + (is_modelopt ? ".weight_scale_2" : ".weight_global_scale")] =
      to_raw({{1}, {is_modelopt ? scale : 1 / scale}, DataType::fp32});
}

}  // namespace

void quantize_module(TinyCheckpoint& checkpoint, const std::string& module, const Recipe& recipe) {
  if (recipe.packing == Packing::nvfp4 || recipe.packing == Packing::modelopt) {
    return quantize_to_nvfp4(checkpoint, module, recipe.packing == Packing::modelopt);
  }
  StoredTensor& weight = checkpoint.tensors.at(module + ".weight");
  const int rows = weight.shape[0], columns = weight.shape[1];
  const int down = recipe.block_rows > 0 ? recipe.block_rows : rows;
  const int across = recipe.block_columns > 0 ? recipe.block_columns : columns;
  const bool is_fp8 = recipe.packing == Packing::fp8;

  Grid groups(1, columns);
  for (int column = 0; column < columns; ++column) groups.at(0, column) = std::floor(1.0 * column / across);
  if (recipe.shuffle != 0) std::ranges::shuffle(groups.cells, std::mt19937(recipe.shuffle));

  std::mt19937 engine(checkpoint.substitutes.size());
  Grid codes(rows, columns), scales((rows + down - 1) / down, (columns + across - 1) / across), zeros = scales;
  const double size = (is_fp8 ? 0.006 : 0.1) / std::sqrt(columns);
  const DataType scale_type = is_fp8 ? DataType::fp32 : weight.type;
  for (double& code : codes.cells) code = is_fp8 ? engine() % 127 + (engine() & 128) : engine() % 16;
  for (double& scale : scales.cells) scale = rounded(size * (1 + engine() % 100 / 100.0), scale_type);
  for (double& zero : zeros.cells) zero = recipe.packing == Packing::compressed_symmetric ? 8 : engine() % 16;
  for (int i = 0; i < rows * columns; ++i) {
    const int block = i / columns / down, group = static_cast<int>(groups.cells[i % columns]);
    const double value = is_fp8 ? e4m3(static_cast<int>(codes.cells[i])) : codes.cells[i] - zeros.at(block, group);
    weight.values[i] = static_cast<float>(value * scales.at(block, group));
  }

  RawTensor group_index = groups.integers();
  group_index.shape = {columns};
  auto& stored = checkpoint.substitutes[module + ".weight"] = {};
  if (is_fp8) {
    stored[module + ".weight"] = codes.integers("F8_E4M3", 1);
    stored[module + ".weight_scale_inv"] = scales.numbers(scale_type);
  } else if (recipe.packing == Packing::compressed || recipe.packing == Packing::compressed_symmetric) {
    stored[module + ".weight_packed"] = codes.words().integers();
    stored[module + ".weight_scale"] = scales.numbers(scale_type);
    if (recipe.shuffle != 0) stored[module + ".weight_g_idx"] = group_index;
    if (recipe.packing == Packing::compressed_symmetric) return;
    stored[module + ".weight_zero_point"] = zeros.transposed().words().transposed().integers();
  } else if (recipe.packing == Packing::awq) {
    constexpr std::array kOrder{0, 2, 4, 6, 1, 3, 5, 7};
    stored[module + ".qweight"] = codes.transposed().words(kOrder).integers();
    stored[module + ".qzeros"] = zeros.transposed().words(kOrder).integers();
    stored[module + ".scales"] = scales.transposed().numbers(scale_type);
  } else {
    stored[module + ".qweight"] = codes.words().transposed().integers();
    stored[module + ".qzeros"] = gptq_zeros(zeros, recipe.packing).integers();
    stored[module + ".scales"] = scales.transposed().numbers(scale_type);
    stored[module + ".g_idx"] = group_index;
  }
}

void quantize_layers(TinyCheckpoint& checkpoint, const Recipe& recipe) {
  for (const auto& [name, tensor] : checkpoint.tensors) {
    if (name.ends_with("_proj.weight")) quantize_module(checkpoint, name.substr(0, name.rfind('.')), recipe);
  }
  checkpoint.write_tensors();
  checkpoint.edit_config(R"({"quantization_config": )" + quantization_config(recipe) + '}');
}

std::string quantization_config(const Recipe& recipe) {
  const std::string size = fmt::format(R"("group_size": {})", recipe.block_columns);
  switch (recipe.packing) {
    case Packing::awq: return R"({"quant_method": "awq", "bits": 4, "version": "GEMM", )" + size + '}';
    case Packing::gptq: return R"({"quant_method": "gptq", "bits": 4, )" + size + '}';
    case Packing::gptq_borrowing:
      return R"({"quant_method": "gptq", "bits": 4, "meta": {"quantizer": ["gptqmodel:2.2.0"]}, )" + size + '}';
    case Packing::gptq_v2:
      return R"({"quant_method": "gptq", "bits": 4, "checkpoint_format": "gptq_v2", )" + size + '}';
    case Packing::fp8:
      if (recipe.block_columns < 0) return R"({"quant_method": "fp8"})";
      return fmt::format(R"({{"quant_method": "fp8", "weight_block_size": [{}, {}]}})", recipe.block_rows,
                         recipe.block_columns);
    case Packing::nvfp4:
      return R"({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized", "config_groups": {"all": )"
             R"({"weights": {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}}}})";
    case Packing::modelopt: return R"({"quant_method": "modelopt", "quant_algo": "NVFP4"})";
    default:
      return fmt::format(R"({{"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": )"
                         R"({{"all": {{"weights": {{"num_bits": 4, "symmetric": {}, {}}}}}}}}})",
                         recipe.packing == Packing::compressed_symmetric, size);
  }
}

}  // namespace everkernel::test
