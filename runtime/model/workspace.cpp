// The scratches keep state between steps, so they must not move with a step's rows. Steps of up to kMaxRows rows use
// the front of the workspace. Wider ones use what follows, divided for the most rows that it can hold.
#include "runtime/model/workspace.hpp"

#include <algorithm>

#include "kernels/common/tiled.hpp"
#include "kernels/gemm/arguments.hpp"
#include "runtime/model/arena.hpp"

namespace everkernel::detail {
namespace {

// One tile of a GEMM must take them all. Only then does each output follow from all rows, as lower.cpp relies on.
constexpr int kHandedRows = kNarrowRows;

// No attention needs more scratch for kMaxRows rows. With that much, the GEMM's has one place for all models.
constexpr AttentionShape kRoomiestShape{.heads = 1, .kv_heads = 1, .head_dim = 128};

// For each row. Llama needs none of them.
struct ExtraWidths {
  std::size_t prepared = 0;
  std::size_t projected = 0;
  std::size_t own_bytes = 0;
};

ExtraWidths extra_widths(const ModelState& model) {
  ExtraWidths widths;
  const auto count = [&](const Linear& linear) {
    if (linear.needs_prepared_input()) widths.prepared = std::max<std::size_t>(widths.prepared, linear.matrix.columns);
    if (!linear.output_norm.gains.empty()) widths.projected = linear.matrix.rows;
  };
  for (const Layer& layer : model.weights.layers) {
    for (const Linear* linear : {&layer.qkv, &layer.output, &layer.up, &layer.down}) count(*linear);
  }
  count(model.weights.head);
  for (const family::Layer& layer : model.config.architecture.layers) {
    const int bytes =
        std::max(layer.after_attention.scratch_bytes_per_row, layer.after_feed_forward.scratch_bytes_per_row);
    widths.own_bytes = std::max<std::size_t>(widths.own_bytes, bytes);
  }
  return widths;
}

class Divider {
 public:
  Divider(const ModelState& model, const CacheFormat& format)
      : info_(model.config.info), shape_(attention_shape(info_, format)), extra_(extra_widths(model)) {}

  [[nodiscard]] Workspace divide(int rows, Span<void> memory) const {
    Arena arena(memory);
    return take(arena, rows);
  }

  [[nodiscard]] std::size_t bytes(int rows) const {
    Arena arena({});
    take(arena, rows);
    return arena.used();
  }

 private:
  Workspace take(Arena& arena, int rows) const {
    if (rows > kMaxRows) take_part(arena, kMaxRows);
    return take_part(arena, rows);
  }

  Workspace take_part(Arena& arena, int rows) const {
    // A step of few rows may still ask for the logits of kMaxRows.
    const int most = std::max(rows, kMaxRows), queries = info_.heads * info_.head_dim;
    const std::size_t count = rows, element = size_of(info_.type), tiled = tiled_rows(rows);
    const std::size_t qkv = queries + 2 * info_.kv_heads * info_.head_dim;
    const std::size_t row_bytes = sizeof(float) * (qkv + 2 * info_.hidden) + element * (queries + info_.ffn);
    const std::size_t layer_bytes = std::min(rows, kHandedRows) * row_bytes + 5 * Arena::kAlignment;
    const AttentionShape& shape = rows > kMaxRows ? shape_ : kRoomiestShape;
    return {.attention_scratch = arena.take(attention_scratch_bytes(shape, most)),
            .gemm_scratch = arena.take(gemm_scratch_bytes(most, std::max({info_.hidden, queries, info_.ffn}))),
            .picked = arena.take<float>(kMaxRows * info_.hidden),
            .qkv = arena.take<float>(count * qkv),
            .attended = arena.take(tiled * queries * element),
            .activated = arena.take(tiled * info_.ffn * element),
            .prepared = arena.take(most * extra_.prepared * element),
            .projected = arena.take<float>(count * extra_.projected),
            .own_scratch = arena.take(count * extra_.own_bytes),
            .hand_offs = arena.take(rows <= kMaxRows ? info_.layers * layer_bytes : 0)
                             .slice(0, rows <= kHandedRows ? ~std::size_t{0} : 0)};
  }

  const ModelInfo& info_;
  AttentionShape shape_;
  ExtraWidths extra_;
};

}  // namespace

AttentionShape attention_shape(const ModelInfo& info, const CacheFormat& format) {
  return {info.heads, info.kv_heads, info.head_dim, info.type, format.page_tokens, format.type};
}

std::size_t workspace_bytes(const ModelState& model, int rows, const CacheFormat& format) {
  return Divider(model, format).bytes(rows);
}

Workspace divide_workspace(const ModelState& model, const ForwardStep& step) {
  const Divider divider(model, step.cache_format);
  int rows = step.rows;
  for (int more = rows > kMaxRows ? ForwardStep::kMostRows : 0; more > 0; more /= 2) {
    if (rows + more <= ForwardStep::kMostRows && divider.bytes(rows + more) <= step.workspace.bytes()) rows += more;
  }
  return divider.divide(rows, step.workspace);
}

}  // namespace everkernel::detail
