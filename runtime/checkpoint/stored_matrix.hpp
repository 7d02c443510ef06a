// One module's weights as a checkpoint stores them, in any of the formats that are read.
#pragma once

#include <everkernel/gemm_kinds.hpp>

#include <cstdint>
#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "kernels/gemm/pack_arguments.hpp"
#include "runtime/checkpoint/quantization_config.hpp"
#include "runtime/checkpoint/safetensors.hpp"

namespace everkernel::detail {

/// Weight (row, column) is a number, or (code - zero(row, groups[column])) * scale(row, groups[column]).
/// NVFP4 has one group, and each code is multiplied by its block's scale too.
struct StoredMatrix {
  int rows = 0;
  int columns = 0;
  Quantization quantization = Quantization::none;
  Arrangement arrangement = Arrangement::rows;
  const Tensor* values = nullptr;
  std::size_t first_value = 0;     ///< Where it starts among them, in a tensor that holds a stack.
  int row_step = 1;                ///< 2 if its rows take turns with another matrix's.
  DataType type = DataType::bf16;  ///< Of the numbers, or of the scales.

  std::vector<std::int32_t> groups{};
  int group_count = 1;
  int rows_per_scale = 1;
  const Tensor* scales = nullptr;
  bool scales_are_exponents = false;
  bool scales_divide = false;
  const Tensor* block_scales = nullptr;  ///< Of NVFP4.
  const Tensor* zeros = nullptr;         ///< Null if they are all in the middle.
  bool zeros_are_bytes = false;
  ZeroShift zero_shift = ZeroShift::none;

  /// Keeps every other row of a member of a stack, from `first` on.
  void take_alternate_rows(int first);

  [[nodiscard]] float scale(int row, int group) const;
  [[nodiscard]] int zero(int row, int group) const;
  /// Its e4m3, which is 0 past the last column.
  [[nodiscard]] std::uint8_t block_scale(int row, int column) const;
  [[nodiscard]] float weight(int row, int column) const;
};

/// Hands out a checkpoint's tensors once their types and shapes are checked. Throws CheckpointError.
class TensorReader {
 public:
  TensorReader(std::filesystem::path folder, const Tensors& tensors, QuantizationConfig config)
      : folder_(std::move(folder)), tensors_(tensors), config_(std::move(config)) {}

  /// `transposed` is said of the module when it is not quantised.
  StoredMatrix matrix(const std::string& module, int rows, int columns, bool transposed);
  /// One of the `members` matrices in a tensor.
  StoredMatrix member(const std::string& name, int index, int members, int rows, int columns, bool transposed);
  const Tensor& vector(const std::string& name, const std::vector<int>& shape) {
    return numbers(name, {shape.begin(), shape.end()});
  }

  /// Whether the tensor has been handed out, or passed over as of no effect.
  [[nodiscard]] bool has_used(const std::string& name) const { return used_.contains(name); }

 private:
  using Shape = std::vector<std::int64_t>;

  const Tensor& take(const std::string& name);
  const Tensor& take(const std::string& name, const std::string& dtype, const Shape& shape);
  const Tensor& numbers(const std::string& name, const Shape& shape);
  void require_shape(const std::string& name, const Shape& shape) const;
  void require_method(const std::string& name, bool allowed) const;

  void read_awq_or_gptq(const std::string& module, StoredMatrix& matrix);
  void read_compressed(const std::string& module, StoredMatrix& matrix);
  void read_fp8(const std::string& module, StoredMatrix& matrix);
  void read_nvfp4(const std::string& module, StoredMatrix& matrix);
  StoredMatrix mxfp4_member(const std::string& name, int index, int members, int rows, int columns);
  void read_scales(const std::string& name, const std::string& group_index, StoredMatrix& matrix);
  void read_group_index(const std::string& name, StoredMatrix& matrix);
  void pass_over_extras(const std::string& module);

  std::filesystem::path folder_;
  const Tensors& tensors_;
  QuantizationConfig config_;
  std::set<std::string> used_;
};

/// Whether a module has codes in place of a weight of plain numbers.
bool is_quantized(const Tensors& tensors, const std::string& module);

}  // namespace everkernel::detail
