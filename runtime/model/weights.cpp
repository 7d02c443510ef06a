#include "runtime/model/weights.hpp"

#include "runtime/model/arena.hpp"

namespace everkernel::detail {
namespace {

// One of the checkpoint's modules whose rows are stacked into a matrix.
struct Part {
  std::string module;
  int rows;
};

struct LinearShape {
  std::string norm;
  std::vector<Part> parts;
  int columns;
  bool bias = false;
  bool gated = false;
};

class Planner {
 public:
  Planner(const Config& config, Span<void> memory) : config_(config), arena_(memory) {}

  Layout plan() && {
    const ModelInfo& info = config_.info;
    Weights& weights = layout_.weights;
    weights.rope_frequencies = arena_.take<float>(info.head_dim / 2);
    weights.embeddings = table(kEmbeddingsTensor);
    for (int i = 0; i < info.layers; ++i) weights.layers.push_back(layer("model.layers." + std::to_string(i) + '.'));
    weights.head.norm = norm("model.norm");
    weights.head.matrix = config_.tied ? weights.embeddings : table(kHeadTensor);
    layout_.bytes = arena_.used();
    return std::move(layout_);
  }

 private:
  Layer layer(const std::string& prefix) {
    const ModelInfo& info = config_.info;
    const int queries = info.heads * info.head_dim;
    const int keys = info.kv_heads * info.head_dim;
    const LinearShape qkv{
        .norm = "input_layernorm",
        .parts = {{"self_attn.q_proj", queries}, {"self_attn.k_proj", keys}, {"self_attn.v_proj", keys}},
        .columns = info.hidden,
        .bias = config_.qkv_bias};
    const LinearShape output{
        .parts = {{"self_attn.o_proj", info.hidden}}, .columns = queries, .bias = config_.output_bias};
    const LinearShape gate_up{.norm = "post_attention_layernorm",
                              .parts = {{"mlp.gate_proj", info.ffn}, {"mlp.up_proj", info.ffn}},
                              .columns = info.hidden,
                              .bias = config_.mlp_bias,
                              .gated = true};
    const LinearShape down{.parts = {{"mlp.down_proj", info.hidden}}, .columns = info.ffn, .bias = config_.mlp_bias};
    return {linear(prefix, qkv), linear(prefix, output), linear(prefix, gate_up), linear(prefix, down)};
  }

  Linear linear(const std::string& prefix, const LinearShape& shape) {
    int rows = 0;
    for (const Part& part : shape.parts) rows += part.rows;
    const Linear placed{.norm = shape.norm.empty() ? Span<float>{} : norm(prefix + shape.norm),
                        .matrix = matrix(rows, shape.columns, shape.gated),
                        .bias = shape.bias ? arena_.take<float>(rows) : Span<float>{}};
    int first = 0;
    for (const Part& part : shape.parts) {
      const std::string module = prefix + part.module;
      layout_.matrices.push_back({module + ".weight", placed.matrix, first, part.rows});
      if (shape.bias) layout_.vectors.push_back({module + ".bias", placed.bias.slice(first, part.rows), part.rows});
      first += part.rows;
    }
    return placed;
  }

  PackedMatrix table(const std::string& tensor) {
    const PackedMatrix placed = matrix(config_.info.vocabulary, config_.info.hidden, false);
    layout_.matrices.push_back({tensor, placed, 0, placed.rows});
    return placed;
  }

  Span<float> norm(const std::string& module) {
    const Span<float> gains = arena_.take<float>(config_.info.hidden);
    layout_.vectors.push_back({module + ".weight", gains, config_.info.hidden});
    return gains;
  }

  PackedMatrix matrix(int rows, int columns, bool gated) {
    return {arena_.take(packed_bytes(rows, columns)), rows, columns, config_.info.type, gated};
  }

  const Config& config_;
  Arena arena_;
  Layout layout_;
};

}  // namespace

Layout lay_out(const Config& config, Span<void> memory) { return Planner(config, memory).plan(); }

}  // namespace everkernel::detail
