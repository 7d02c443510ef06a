#include "runtime/checkpoint/stored_matrix.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <optional>

#include "runtime/checkpoint/files.hpp"

namespace everkernel::detail {
namespace {

// AWQ and GPTQ keep scales and zeros as [groups][rows], and the others as [rows][groups].
bool has_groups_first(const StoredMatrix& matrix) { return matrix.arrangement != Arrangement::rows; }

float stored_e4m3(std::uint8_t code) { return is_e4m3_nan(code) ? std::nanf("") : e4m3_value(code); }

bool is_all_zero(const Tensor& tensor) { return tensor.bytes.find_first_not_of('\0') == std::string_view::npos; }

// The block that gives `down` by `across` scales. The shape alone cannot tell, since the last block may be smaller.
std::optional<ScaleBlock> fit_block(const StoredMatrix& matrix, std::int64_t down, std::int64_t across,
                                    const std::vector<ScaleBlock>& named) {
  if (across == 1 && down == matrix.rows) return ScaleBlock{1, matrix.columns};
  if (across == 1 && down == 1 && !has_groups_first(matrix)) return ScaleBlock{matrix.rows, matrix.columns};
  std::optional<ScaleBlock> found;
  for (const ScaleBlock& block : named) {
    if (has_groups_first(matrix) && block.rows != 1) continue;
    if (ceil_div(matrix.rows, block.rows) != down || ceil_div(matrix.columns, block.columns) != across) continue;
    if (found && (found->rows != block.rows || found->columns != block.columns)) return std::nullopt;
    found = block;
  }
  return found;
}

}  // namespace

void StoredMatrix::take_alternate_rows(int first) {
  first_value += std::size_t{1} * first * (arrangement == Arrangement::rows ? columns : 1);
  rows /= 2;
  row_step = 2;
}

float StoredMatrix::scale(int row, int group) const {
  // In a stack, the rows before it have scales too.
  const std::size_t stored_row = first_value / columns + std::size_t{1} * row * row_step;
  const std::size_t index =
      has_groups_first(*this) ? std::size_t{1} * group * rows + row : stored_row / rows_per_scale * group_count + group;
  if (scales_divide) return 1 / scales->number_at(type, index);
  if (!scales_are_exponents) return scales->number_at(type, index);
  return std::ldexp(1.0F, scales->at<std::uint8_t>(index) - 127);
}

int StoredMatrix::zero(int row, int group) const {
  if (zeros == nullptr) return 8;
  const std::size_t block = row / rows_per_scale;
  if (zeros_are_bytes) return (zeros->at<std::uint8_t>(block * group_count + group) + 8) & 15;
  const std::size_t index = has_groups_first(*this) ? std::size_t{1} * group * ceil_div(rows, 8) + block / 8
                                                    : block / 8 * group_count + group;
  const std::uint32_t word = zeros->at<std::uint32_t>(index) + (zero_shift == ZeroShift::borrows ? 0x11111111 : 0);
  const std::size_t nibble = nibble_of_row(arrangement, block % 8);
  return static_cast<int>((word >> 4 * nibble) + (zero_shift == ZeroShift::wraps ? 1 : 0)) & 15;
}

std::uint8_t StoredMatrix::block_scale(int row, int column) const {
  return column < columns ? block_scales->at<std::uint8_t>((std::size_t{1} * row * columns + column) / kBlockSide) : 0;
}

float StoredMatrix::weight(int row, int column) const {
  const std::size_t index = first_value + index_in(arrangement, rows * row_step, columns, row * row_step, column);
  if (quantization == Quantization::none) return values->number_at(type, index);
  const int group = groups[column];
  if (format_sizes(quantization).code_bits == 4) {
    const int code = values->at<std::uint8_t>(index / 2) >> index % 2 * 4 & 15;
    if (quantization == Quantization::int4) return static_cast<float>(code - zero(row, group)) * scale(row, group);
    return e2m1_value(code) * (block_scales != nullptr ? stored_e4m3(block_scale(row, column)) : 1) * scale(row, group);
  }
  return stored_e4m3(values->at<std::uint8_t>(index)) * scale(row, group);
}

bool is_quantized(const Tensors& tensors, const std::string& module) {
  const auto weight = tensors.find(module + ".weight");
  if (weight != tensors.end()) return weight->second.dtype == "F8_E4M3" || weight->second.dtype == "U8";
  return tensors.contains(module + ".qweight") || tensors.contains(module + ".weight_packed");
}

StoredMatrix TensorReader::matrix(const std::string& module, int rows, int columns, bool transposed) {
  StoredMatrix matrix{.rows = rows, .columns = columns};
  // They say how to round the KV cache, and a module that is not quantised may have them too.
  if (config_.method == Method::modelopt) used_.insert({module + ".k_scale", module + ".v_scale"});
  if (!is_quantized(tensors_, module)) {
    matrix.arrangement = transposed ? Arrangement::columns : Arrangement::rows;
    matrix.values = &numbers(module + ".weight", transposed ? Shape{columns, rows} : Shape{rows, columns});
    matrix.type = *matrix.values->type();
    return matrix;
  }
  if (tensors_.contains(module + ".qweight")) {
    read_awq_or_gptq(module, matrix);
  } else if (transposed) {
    refuse(folder_, fmt::format("{} is a quantised Conv1D, which only GPTQ defines. Use a GPTQ or 16-bit version.",
                                quote(module)));
  } else if (take(module + (tensors_.contains(module + ".weight_packed") ? ".weight_packed" : ".weight")).dtype ==
             "U8") {
    read_nvfp4(module, matrix);
  } else if (tensors_.contains(module + ".weight_packed")) {
    read_compressed(module, matrix);
  } else {
    read_fp8(module, matrix);
  }
  pass_over_extras(module);
  return matrix;
}

StoredMatrix TensorReader::member(const std::string& name, int index, int members, int rows, int columns,
                                  bool transposed) {
  if (tensors_.contains(name + "_blocks")) return mxfp4_member(name, index, members, rows, columns);
  if (const Tensor& stack = take(name); !stack.type()) {
    refuse(folder_,
           fmt::format("tensor {} is a stack of type {}, but experts in that format need a tensor each. Use the "
                       "model's 16-bit version, which can be quantised while loading.",
                       quote(name), quote(stack.dtype)));
  }
  const Tensor& tensor = numbers(name, transposed ? Shape{members, columns, rows} : Shape{members, rows, columns});
  return {.rows = rows,
          .columns = columns,
          .arrangement = transposed ? Arrangement::columns : Arrangement::rows,
          .values = &tensor,
          .first_value = std::size_t{1} * index * rows * columns,
          .type = *tensor.type()};
}

StoredMatrix TensorReader::mxfp4_member(const std::string& name, int index, int members, int rows, int columns) {
  constexpr int kGroup = Mxfp4Format::kMostGroup;
  require_method(name + "_blocks", config_.method == Method::mxfp4);
  if (columns % kGroup != 0) {
    refuse(folder_, fmt::format("{} has {} columns, but MXFP4 needs a multiple of 32.", quote(name), columns));
  }
  StoredMatrix matrix{.rows = rows,
                      .columns = columns,
                      .quantization = Quantization::mxfp4,
                      .values = &take(name + "_blocks", "U8", {members, rows, columns / kGroup, kGroup / 2}),
                      .first_value = std::size_t{1} * index * rows * columns,
                      .type = DataType::fp32,
                      .group_count = columns / kGroup,
                      .scales = &take(name + "_scales", "U8", {members, rows, columns / kGroup}),
                      .scales_are_exponents = true};
  for (int column = 0; column < columns; ++column) matrix.groups.push_back(column / kGroup);
  return matrix;
}

void TensorReader::read_awq_or_gptq(const std::string& module, StoredMatrix& matrix) {
  const bool is_awq = config_.method == Method::awq;
  const std::string name = module + ".qweight";
  require_method(name, is_awq || config_.method == Method::gptq);
  if (is_awq && matrix.rows % 8 != 0) {
    refuse(folder_, fmt::format("{} has {} rows, but AWQ needs a multiple of 8.", quote(module), matrix.rows));
  }
  matrix.quantization = Quantization::int4;
  matrix.arrangement = is_awq ? Arrangement::awq : Arrangement::gptq;
  matrix.values =
      &take(name, "I32", is_awq ? Shape{matrix.columns, matrix.rows / 8} : Shape{matrix.columns / 8, matrix.rows});
  const std::string group_index = module + ".g_idx";
  read_scales(module + ".scales", group_index, matrix);
  if (config_.scatters_groups && matrix.group_count > 1 && !tensors_.contains(group_index)) {
    refuse(folder_, fmt::format("tensor {} is missing, but \"desc_act\" is true, so only it can tell each column's "
                                "group. Download the model again.",
                                quote(group_index)));
  }
  matrix.zeros = &take(module + ".qzeros", "I32", {matrix.group_count, ceil_div(matrix.rows, 8)});
  matrix.zero_shift = config_.zero_shift;
}

void TensorReader::read_compressed(const std::string& module, StoredMatrix& matrix) {
  require_method(module + ".weight_packed", config_.method == Method::compressed_tensors);
  matrix.quantization = Quantization::int4;
  matrix.values = &take(module + ".weight_packed", "I32", {matrix.rows, matrix.columns / 8});
  read_scales(module + ".weight_scale", module + ".weight_g_idx", matrix);
  used_.insert(module + ".weight_shape");

  const std::string name = module + ".weight_zero_point";
  if (config_.may_lack_zeros && !tensors_.contains(name)) return;
  // They are not packed in older files, nor if there is one for a tensor or a block.
  matrix.zeros_are_bytes = take(name).dtype == "I8";
  matrix.zeros =
      matrix.zeros_are_bytes
          ? &take(name, "I8", matrix.scales->shape)
          : &take(name, "I32", {ceil_div(ceil_div(matrix.rows, matrix.rows_per_scale), 8), matrix.group_count});
}

void TensorReader::read_fp8(const std::string& module, StoredMatrix& matrix) {
  const Method method = config_.method;
  require_method(module + ".weight",
                 method == Method::fp8 || method == Method::compressed_tensors || method == Method::modelopt);
  matrix.quantization = Quantization::fp8;
  matrix.values = &take(module + ".weight", "F8_E4M3", {matrix.rows, matrix.columns});
  // Whatever its name says, it multiplies.
  const std::string inverse = module + ".weight_scale_inv";
  read_scales(tensors_.contains(inverse) ? inverse : module + ".weight_scale", module + ".weight_g_idx", matrix);
}

// The two makers differ in their names, and in that compressed-tensors stores the inverse of the tensor's scale.
void TensorReader::read_nvfp4(const std::string& module, StoredMatrix& matrix) {
  const bool is_modelopt = !tensors_.contains(module + ".weight_packed");
  const std::string name = module + (is_modelopt ? ".weight" : ".weight_packed");
  require_method(name, config_.method == (is_modelopt ? Method::modelopt : Method::compressed_tensors));
  if (matrix.columns % kBlockSide != 0) {
    refuse(folder_, fmt::format("{} has {} columns, but NVFP4 needs a multiple of 16.", quote(module), matrix.columns));
  }
  matrix.quantization = Quantization::nvfp4;
  matrix.values = &take(name, "U8", {matrix.rows, matrix.columns / 2});
  matrix.block_scales = &take(module + ".weight_scale", "F8_E4M3", {matrix.rows, matrix.columns / kBlockSide});
  const std::string scale = module + (is_modelopt ? ".weight_scale_2" : ".weight_global_scale");
  matrix.scales = &numbers(scale, Shape(take(scale).shape.size(), 1));
  matrix.scales_divide = !is_modelopt;
  matrix.type = *matrix.scales->type();
  matrix.rows_per_scale = matrix.rows;
  matrix.groups.resize(matrix.columns);
}

void TensorReader::read_scales(const std::string& name, const std::string& group_index, StoredMatrix& matrix) {
  const Tensor& scales = take(name);
  matrix.scales_are_exponents = scales.dtype == "F8_E8M0";
  matrix.scales = &scales;
  matrix.type = matrix.scales_are_exponents ? DataType::fp32 : *numbers(name, scales.shape).type();

  Shape sides = scales.shape;
  while (sides.size() > 2 && sides.back() == 1) sides.pop_back();
  if (sides.size() < 2) sides.resize(2, 1);
  if (has_groups_first(matrix)) std::swap(sides[0], sides[1]);
  const auto& named = matrix.quantization == Quantization::fp8 ? config_.fp8_blocks : config_.int4_blocks;
  const std::optional<ScaleBlock> block = fit_block(matrix, sides[0], sides[1], named);
  if (!block || sides.size() > 2) {
    refuse(folder_, fmt::format("tensor {} has the shape {}, which does not follow from {} by {} weights and the group "
                                "size in the quantisation's settings. Check that they belong together.",
                                quote(name), scales.shape, matrix.rows, matrix.columns));
  }
  matrix.rows_per_scale = block->rows;
  matrix.group_count = static_cast<int>(sides[1]);
  matrix.groups.resize(matrix.columns);
  for (int column = 0; column < matrix.columns; ++column) matrix.groups[column] = column / block->columns;
  if (tensors_.contains(group_index)) read_group_index(group_index, matrix);
}

void TensorReader::read_group_index(const std::string& name, StoredMatrix& matrix) {
  const bool is_wide = take(name).dtype == "I64";
  const Tensor& index = take(name, is_wide ? "I64" : "I32", {matrix.columns});
  // compressed-tensors fills an index that it never set with -1, if it saves it at all.
  if (index.bytes.find_first_not_of('\xFF') == std::string_view::npos) return;
  for (int column = 0; column < matrix.columns; ++column) {
    const std::int64_t group = is_wide ? index.at<std::int64_t>(column) : index.at<std::int32_t>(column);
    if (group < 0 || group >= matrix.group_count) {
      refuse(folder_, fmt::format("tensor {} puts column {} in group {}, but there are {} groups. Download it again.",
                                  quote(name), column, group, matrix.group_count));
    }
    matrix.groups[column] = static_cast<std::int32_t>(group);
  }
}

void TensorReader::pass_over_extras(const std::string& module) {
  // They say how to round the activations, which we do not do.
  for (const char* part :
       {".input_scale", ".input_zero_point", ".input_scale_ub", ".input_global_scale", ".activation_scale"}) {
    used_.insert(module + part);
  }
  // AutoGPTQ gives every module a bias, and compressed-tensors once gave FP8 a zero point.
  for (const char* part : {".bias", ".weight_zero_point"}) {
    const auto extra = tensors_.find(module + part);
    if (extra != tensors_.end() && is_all_zero(extra->second)) used_.insert(extra->first);
  }
}

const Tensor& TensorReader::take(const std::string& name) {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) {
    refuse(folder_, fmt::format("tensor {} is missing. Check that config.json belongs to these weights.", quote(name)));
  }
  used_.insert(name);
  return found->second;
}

const Tensor& TensorReader::take(const std::string& name, const std::string& dtype, const Shape& shape) {
  const Tensor& tensor = take(name);
  if (tensor.dtype != dtype) {
    refuse(folder_, fmt::format("tensor {} is of type {}, but its format calls for {}.", quote(name),
                                quote(tensor.dtype), dtype));
  }
  require_shape(name, shape);
  return tensor;
}

const Tensor& TensorReader::numbers(const std::string& name, const Shape& shape) {
  const Tensor& tensor = take(name);
  if (!tensor.type()) {
    refuse(folder_, fmt::format("tensor {} is of type {}, but only BF16, F16 and F32 are supported, and F8_E4M3 for "
                                "weights with scales. Use the model's 16-bit version.",
                                quote(name), quote(tensor.dtype)));
  }
  require_shape(name, shape);
  return tensor;
}

void TensorReader::require_shape(const std::string& name, const Shape& shape) const {
  const Shape& stored = tensors_.at(name).shape;
  if (stored == shape) return;
  refuse(folder_,
         fmt::format("tensor {} has the shape {}, but config.json calls for {}. Check that they belong together.",
                     quote(name), stored, shape));
}

void TensorReader::require_method(const std::string& name, bool allowed) const {
  if (allowed) return;
  refuse(folder_, fmt::format("tensor {} is quantised, but {}. Download config.json and any quantize_config.json or "
                              "quant_config.json again.",
                              quote(name),
                              config_.method == Method::none ? "there is no quantization_config to say how"
                                                             : "not by the method in quantization_config"));
}

}  // namespace everkernel::detail
