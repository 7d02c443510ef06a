// Where a model's weights are in its one allocation, and which of a checkpoint's tensors goes where.
#pragma once

#include <everkernel/gemm.hpp>

#include <string>
#include <vector>

#include "runtime/model/config.hpp"

namespace everkernel::detail {

inline constexpr const char* kEmbeddingsTensor = "model.embed_tokens.weight";
inline constexpr const char* kHeadTensor = "lm_head.weight";

/// A matrix with the norm before it and the bias after it. Either may be empty.
struct Linear {
  Span<float> norm;
  PackedMatrix matrix;
  Span<float> bias;
};

struct Layer {
  Linear qkv;
  Linear output;
  Linear gate_up;
  Linear down;
};

struct Weights {
  PackedMatrix embeddings;
  std::vector<Layer> layers;
  Linear head;
  Span<float> rope_frequencies;
};

/// A tensor of [rows][matrix.columns], and the rows of `matrix` that it becomes.
struct MatrixSlot {
  std::string tensor;
  PackedMatrix matrix;
  int first_row;
  int rows;
};

/// A tensor of [size], kept as fp32.
struct VectorSlot {
  std::string tensor;
  Span<float> values;
  int size;
};

struct Layout {
  Weights weights;
  std::vector<MatrixSlot> matrices;
  std::vector<VectorSlot> vectors;
  std::size_t bytes = 0;
};

/// Without `memory` all spans are empty, and the rest is the same.
Layout lay_out(const Config& config, Span<void> memory = {});

}  // namespace everkernel::detail
