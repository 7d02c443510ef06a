#include "runtime/model/weights.hpp"

#include <algorithm>
#include <array>
#include <numeric>

#include "runtime/model/arena.hpp"

namespace everkernel::detail {
namespace {

struct MatrixShape {
  std::vector<int> parts;  ///< The rows of each, from the top.
  int columns;
  bool gated = false;
  MatrixRole role = MatrixRole::projection;
};

float gain_offset(const family::Norm& norm) { return norm.kind == family::NormKind::rms_plus_one ? 1 : 0; }

class Planner {
 public:
  Planner(const Config& config, Span<void> memory) : config_(config), info_(config.info), arena_(memory) {}

  Layout plan() && {
    const family::Architecture& model = config_.architecture;
    Weights& weights = layout_.weights;
    weights.embeddings = table(model.embeddings, info_.vocabulary, MatrixRole::embeddings).matrix;
    if (!model.positions.empty())
      weights.positions = table(model.positions, info_.context, MatrixRole::positions).matrix;
    for (const family::Layer& described : model.layers) weights.layers.push_back(layer(described));
    const NormWeights final_norm = norm(model.final_norm, info_.hidden);
    weights.head =
        model.tied ? Linear{.matrix = weights.embeddings} : table(model.head, info_.vocabulary, MatrixRole::head);
    weights.head.norm = final_norm;
    layout_.bytes = arena_.used();
    return std::move(layout_);
  }

 private:
  Layer layer(const family::Layer& described) {
    const family::AttentionBlock& attention = described.attention;
    const family::FeedForwardBlock& mlp = described.feed_forward;
    const int hidden = info_.hidden, queries = info_.heads * info_.head_dim, keys = info_.kv_heads * info_.head_dim;
    return {.qkv = linear(attention.norm, attention.qkv, {{queries, keys, keys}, hidden}),
            .qk_norm = head_norms(attention),
            .rope_frequencies = constant(attention.rope.frequencies),
            .output = linear({}, attention.output, {{hidden}, queries}, attention.output_norm),
            .after_attention = own_vectors(described.after_attention),
            .up = linear(mlp.norm, mlp.up, {std::vector(mlp.gated ? 2 : 1, info_.ffn), hidden, mlp.gated}),
            .down = linear({}, mlp.down, {{hidden}, info_.ffn}, mlp.output_norm),
            .after_feed_forward = own_vectors(described.after_feed_forward)};
  }

  Linear linear(const family::Norm& before, const family::Projection& projection, const MatrixShape& shape,
                const family::Norm& after = {}) {
    const int index = linears_++, rows = std::accumulate(shape.parts.begin(), shape.parts.end(), 0);
    const auto given = config_.formats.find(index);
    const MatrixFormat format = given == config_.formats.end() ? MatrixFormat{} : given->second;
    const Linear placed{.norm = norm(before, shape.columns),
                        .order = arena_.take<std::int32_t>(format.reordered ? shape.columns : 0),
                        .matrix = matrix({{}, rows, shape.columns, info_.type, shape.gated}, format),
                        .bias = arena_.take<float>(projection.bias ? rows : 0),
                        .output_norm = norm(after, rows)};
    int first = 0;
    for (std::size_t i = 0; i < projection.modules.size(); ++i) {
      const std::string& module = projection.modules[i];
      const int count = projection.modules.size() == 1 ? rows : shape.parts[i];
      layout_.matrices.push_back(
          {module, placed.matrix, first, count, projection.transposed, shape.role, index, placed.order});
      if (projection.bias) layout_.vectors.push_back({module + ".bias", placed.bias.slice(first, count), count});
      first += count;
    }
    return placed;
  }

  Linear table(const std::string& module, int rows, MatrixRole role) {
    return linear({}, {{module}}, {.parts = {rows}, .columns = info_.hidden, .role = role});
  }

  PackedMatrix matrix(PackedMatrix placed, const MatrixFormat& format) {
    placed.quantization = format.quantization;
    placed.group = format.group;
    placed.data = arena_.take(packed_bytes(placed));
    return placed;
  }

  NormWeights norm(const family::Norm& described, int size) {
    if (described.module.empty()) return {};
    return {vector(described.module + ".weight", size, gain_offset(described)),
            described.kind == family::NormKind::layer ? vector(described.module + ".bias", size) : Span<float>()};
  }

  Span<float> head_norms(const family::AttentionBlock& block) {
    if (block.query_norm.module.empty()) return {};
    const int size = info_.head_dim;
    const Span<float> both = arena_.take<float>(2 * size);
    for (const auto& [part, gains] :
         {std::pair(&block.query_norm, both.slice(0, size)), {&block.key_norm, both.slice(size)}}) {
      layout_.vectors.push_back({part->module + ".weight", gains, size, gain_offset(*part)});
    }
    return both;
  }

  std::vector<Span<const float>> own_vectors(const family::OwnTasks& own) {
    std::vector<Span<const float>> placed;
    placed.reserve(own.vectors.size());
    for (const auto& [tensor, size] : own.vectors) placed.emplace_back(vector(tensor, size));
    return placed;
  }

  Span<float> vector(const std::string& tensor, int size, float offset = 0) {
    return layout_.vectors.emplace_back(VectorSlot{tensor, arena_.take<float>(size), size, offset}).values;
  }

  // Layers share a table, which then stays in the cache.
  Span<float> constant(const std::vector<float>& values) {
    if (values.empty()) return {};
    const auto known = std::ranges::find(layout_.constants, values, &ConstantSlot::values);
    if (known != layout_.constants.end()) return known->place;
    return layout_.constants.emplace_back(ConstantSlot{arena_.take<float>(values.size()), values}).place;
  }

  const Config& config_;
  const ModelInfo& info_;
  Arena arena_;
  Layout layout_;
  int linears_ = 0;
};

std::string root_of(const std::string& module) { return module.substr(0, module.find('.')) + '.'; }

}  // namespace

Layout lay_out(const Config& config, Span<void> memory) { return Planner(config, memory).plan(); }

bool belongs_to_model(const Config& config, std::string_view tensor) {
  const family::Architecture& model = config.architecture;
  const auto has_part = [&](const std::string& part) { return tensor.find(part) != std::string_view::npos; };
  const auto lies_beside = [&](const std::string* module) { return tensor.starts_with(root_of(*module)); };
  return std::ranges::none_of(model.ignored_tensors, has_part) &&
         std::ranges::any_of(std::array{&model.embeddings, &model.layers.front().attention.qkv.modules.front(),
                                        &model.final_norm.module, &model.head},
                             lies_beside);
}

}  // namespace everkernel::detail
