// Where a model's weights are in its one allocation, and which of a checkpoint's tensors goes where.
#pragma once

#include <everkernel/gemm.hpp>

#include <string>
#include <vector>

#include "runtime/model/config.hpp"

namespace everkernel::detail {

/// An RMSNorm, or with a bias a LayerNorm, or without gains nothing.
struct NormWeights {
  Span<float> gains;
  Span<float> bias;
};

/// A matrix with what comes before and after it, in this order. Only the matrix is always there.
struct Linear {
  NormWeights norm;
  Span<std::int32_t> order;  ///< Packed column j multiplies column order[j] of the input.
  PackedMatrix matrix;
  Span<float> bias;
  NormWeights output_norm;

  /// A GEMM can do only a plain RMSNorm by itself.
  [[nodiscard]] bool needs_prepared_input() const { return !norm.bias.empty() || !order.empty(); }
};

struct Layer {
  Linear qkv;
  Span<float> qk_norm;
  Span<float> rope_frequencies;
  Linear output;
  std::vector<Span<const float>> after_attention;
  Linear up;
  Linear down;
  std::vector<Span<const float>> after_feed_forward;
};

struct Weights {
  PackedMatrix embeddings;
  PackedMatrix positions;  ///< Has no rows in most families.
  std::vector<Layer> layers;
  Linear head;
};

enum class MatrixRole : std::uint8_t { embeddings, positions, projection, head };

/// A module's weights of [rows][matrix.columns], and the rows of `matrix` that they become.
struct MatrixSlot {
  std::string module;
  PackedMatrix matrix;
  int first_row;
  int rows;
  bool transposed;  ///< They are stored as [matrix.columns][rows] instead.
  MatrixRole role;
  int linear;                ///< Numbers the matrices. The slots of one follow each other.
  Span<std::int32_t> order;  ///< To be filled if the matrix's format is reordered.
};

/// A tensor of [size], kept as fp32.
struct VectorSlot {
  std::string tensor;
  Span<float> values;
  int size;
  float offset = 0;  ///< Added to each value.
};

/// Numbers that follow from the config alone.
struct ConstantSlot {
  Span<float> place;
  std::vector<float> values;
};

struct Layout {
  Weights weights;
  std::vector<MatrixSlot> matrices;
  std::vector<VectorSlot> vectors;
  std::vector<ConstantSlot> constants;
  std::size_t bytes = 0;
};

/// Without `memory` all spans are empty, and the rest is the same.
Layout lay_out(const Config& config, Span<void> memory = {});

/// Whether a tensor of this name is likely to matter to the result, so that it is an error if no slot takes it.
bool belongs_to_model(const Config& config, std::string_view tensor);

}  // namespace everkernel::detail
