// Matrix products on tensor cores, with the weights streamed through the load ring.
#pragma once

#include <everkernel/gemm_kinds.hpp>
#include <everkernel/numbers.hpp>
#include <everkernel/task.hpp>

#include <optional>
#include <string>
#include <vector>

namespace everkernel {

/// The most rows that `gemm` takes without a scratch.
inline constexpr int kMaxRows = 32;

/// Dense row-major numbers whose type is known at run time.
template <class Void>
struct Numbers {
  Numbers() = default;
  Numbers(Span<Void> bytes, DataType element) : data(bytes), type(element) {}

  template <detail::PointerConverts<const float> T>
  Numbers(const Span<T>& values) : data(values) {}
  template <detail::PointerConverts<const Bf16> T>
  Numbers(const Span<T>& values) : data(values), type(DataType::bf16) {}
  template <detail::PointerConverts<const Fp16> T>
  Numbers(const Span<T>& values) : data(values), type(DataType::fp16) {}

  Span<Void> data;
  DataType type = DataType::fp32;
};

/// A matrix of `rows` outputs by `columns` inputs, in a private layout that `pack` writes. Do not store it in files.
struct PackedMatrix {
  Span<void> data;  ///< packed_bytes(*this) bytes, or fewer if it is compressed. Aligned to 16.
  int rows = 0;
  int columns = 0;                 ///< A multiple of 8.
  DataType type = DataType::bf16;  ///< bf16 or fp16.
  /// For SwiGLU: the first half of the rows is the gate and the second the up projection. Each is a multiple of 8.
  bool gated = false;
  /// How the weights are stored. They are unpacked to `type` in registers.
  Quantization quantization = Quantization::none;
  int group = 128;  ///< For INT4, the columns that share a scale and a zero: 32, 64 or 128.
  /// Only a Model and the `pack` of <everkernel/owned_matrix.hpp> set this. They make matrices that cannot be written.
  Storage storage = Storage::plain;
};

/// The name of each value of Quantization, in their order.
std::vector<std::string> quantization_names();

/// Without compression. Reads all of `matrix` but its data. Throws InvalidArgument.
std::size_t packed_bytes(const PackedMatrix& matrix);

/// Packs the whole rows in `source` into `matrix`, from its row `first_row` on, and quantises them if it is
/// quantised. Throws InvalidArgument.
Task pack(const PackedMatrix& matrix, const Numbers<const void>& source, int first_row = 0);

/// output = residual + gate(norm(input) weights^T + bias), where each optional part that is empty is left out.
/// The input is rounded to the weights' type after the norm's gains, and sums are fp32.
struct Gemm {
  PackedMatrix weights;
  int rows = 1;               ///< At least 1.
  Numbers<const void> input;  ///< [rows][weights.columns], aligned to four elements.
  Numbers<void> output;       ///< [rows][weights.rows], or half as wide if the weights are gated. Apart from `input`.
  Span<const float> norm{};   ///< [weights.columns]: the gains of an RMSNorm, aligned to 16 bytes.
  float norm_epsilon = 1e-5F;
  Span<const float> bias{};      ///< [weights.rows]
  Span<const float> residual{};  ///< Shaped like `output`, and may be the same memory.
  /// One word, read on the device: only that many of the rows are computed and written.
  Span<const std::int32_t> live_rows{};
  /// A promise that nothing queued or running writes the weights, which lets them load ahead across commands.
  bool constant_weights = false;
  /// Applied to the gate, or to all outputs if there is none. By default SiLU for gated weights, else none.
  std::optional<Activation> activation{};
  /// gemm_scratch_bytes, aligned to 16, zero before the first use and after a failed command. Products of any shapes
  /// may share it. Up to kMaxRows rows can do without, but then read the weights once for each 8 rows.
  Span<void> scratch{};
};

/// The tasks to run in this order. Input and output have fewer than 2^31 elements each. Throws InvalidArgument.
std::vector<Task> gemm(const Gemm& description);

/// Enough for up to `rows` rows of up to `columns` inputs.
std::size_t gemm_scratch_bytes(int rows, int columns);

}  // namespace everkernel
