// What the tasks of a step hand each other.
#pragma once

#include <everkernel/attention.hpp>

#include "runtime/model/state.hpp"

namespace everkernel::detail {

struct Workspace {
  Span<void> attention_scratch;
  Span<void> gemm_scratch;
  Span<float> picked;  ///< The rows whose logits are wanted.
  Span<float> qkv;
  Span<void> attended;
  Span<void> activated;
  Span<void> prepared;    ///< A GEMM's input after a LayerNorm or a change of order.
  Span<float> projected;  ///< A GEMM's output before its norm.
  Span<void> own_scratch;
  Span<void> hand_offs;  ///< For a few rows: a place for each value of each layer.
};

AttentionShape attention_shape(const ModelInfo& info, const CacheFormat& format);

std::size_t workspace_bytes(const ModelState& model, int rows, const CacheFormat& format);

/// `step.workspace` must be large enough.
Workspace divide_workspace(const ModelState& model, const ForwardStep& step);

}  // namespace everkernel::detail
