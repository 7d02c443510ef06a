// One seeded GEMM with its buffers, and what it should give.
#pragma once

#include <limits>

#include "tests/support/numeric.hpp"

namespace everkernel::test {

struct GemmCase {
  int rows;
  int inputs;
  int outputs;
  DataType weights = DataType::bf16;
  DataType input = DataType::fp32;
  DataType output = DataType::fp32;
  DataType source = weights;  ///< What the weights are packed from.
  bool norm = false;
  bool bias = false;
  bool gated = false;
  bool residual = false;
  bool in_place = false;  ///< The residual is the output.
  bool constant_weights = false;
  Quantization quantization = Quantization::none;
  int group = 128;
  std::optional<Activation> activation{};
  bool scratch = rows > kMaxRows;
  bool outliers = false;  ///< Among the weights, which must be bf16.
};

class GemmTrial {
 public:
  GemmTrial(const Runtime& runtime, const GemmCase& given);

  /// The weights are packed in two parts, the later rows first.
  [[nodiscard]] std::vector<Task> packing() const;
  [[nodiscard]] Gemm description() const;

  /// Puts the output back as it was at the start.
  void reset();
  Values output();
  /// With only `live_rows` of the rows computed.
  [[nodiscard]] std::vector<Expected> expected(int live_rows = std::numeric_limits<int>::max()) const;
  [[nodiscard]] std::string name() const;

 private:
  [[nodiscard]] PackedMatrix matrix(Span<void> data) const;
  void quantise(Runtime runtime);
  [[nodiscard]] std::vector<Expected> rounded_input(int row) const;
  [[nodiscard]] Expected product(const std::vector<Expected>& input, int weight_row) const;

  GemmCase case_;
  int weight_rows_;
  std::mt19937 engine_;
  Values weights_, input_, gains_, bias_, residual_;
  Guarded source_buffer_, packed_buffer_, input_buffer_, gains_buffer_, bias_buffer_, residual_buffer_, output_buffer_;
  Buffer<std::byte> scratch_;
  bool wide_;
};

}  // namespace everkernel::test
