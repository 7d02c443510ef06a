// What a family makes is checked once, so that nothing after it has to doubt a size.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "kernels/built_in.hpp"
#include "runtime/model/config.hpp"

namespace everkernel::detail {
namespace {

constexpr int kMaxOwnSize = 1 << 24;

void require(bool condition, std::string_view rule) {
  if (!condition) throw InvalidArgument(std::string(rule));
}

void check_shape(const family::Shape& shape) {
  using family::Shape;
  for (const auto& [name, size] : {std::pair("hidden", &Shape::hidden),
                                   {"layers", &Shape::layers},
                                   {"heads", &Shape::heads},
                                   {"kv_heads", &Shape::kv_heads},
                                   {"head_dim", &Shape::head_dim},
                                   {"ffn", &Shape::ffn},
                                   {"vocabulary", &Shape::vocabulary},
                                   {"context", &Shape::context}}) {
    require_range(fmt::format("Shape::{}", name), shape.*size, 1, family::kLargestShape.*size);
  }
  require(shape.hidden % 8 == 0 && shape.ffn % 8 == 0, "Shape::hidden and Shape::ffn must be multiples of 8.");
  require(shape.heads % shape.kv_heads == 0, "Shape::kv_heads must divide Shape::heads.");
  require(shape.head_dim % 2 == 0 && shape.heads * shape.head_dim % 8 == 0,
          "Shape::head_dim must be even, and all heads together a multiple of 8.");
}

void check_projection(std::string_view what, const family::Projection& projection, std::size_t parts) {
  const std::size_t modules = projection.modules.size();
  require(modules == 1 || modules == parts, fmt::format("{} has {} modules, but needs 1{}.", what, modules,
                                                        parts > 1 ? fmt::format(" or {}", parts) : ""));
}

void check_attention(const family::AttentionBlock& block, const family::Shape& shape) {
  check_projection("AttentionBlock::qkv", block.qkv, 3);
  check_projection("AttentionBlock::output", block.output, 1);
  require(block.query_norm.module.empty() == block.key_norm.module.empty(),
          "AttentionBlock::query_norm and key_norm must be given together.");
  require(block.query_norm.kind != family::NormKind::layer && block.key_norm.kind != family::NormKind::layer,
          "AttentionBlock::query_norm and key_norm must be RMSNorms.");
  const std::vector<float>& frequencies = block.rope.frequencies;
  require(frequencies.empty() || std::ssize(frequencies) == shape.head_dim / 2,
          "Rope::frequencies must have one value for each pair of a head's elements.");
  require(std::ranges::all_of(frequencies, [](float value) { return std::isfinite(value); }),
          "Rope::frequencies must be finite.");
  require(std::isfinite(block.rope.gain) && block.rope.gain > 0, "Rope::gain must be finite and above 0.");
  require(std::isfinite(block.scale) && block.scale >= 0, "AttentionBlock::scale must be finite and 0 or more.");
  require(block.window >= 0, "AttentionBlock::window must be 0 or more.");
}

void check_own_tasks(const family::OwnTasks& own) {
  require_range("OwnTasks::scratch_bytes_per_row", own.scratch_bytes_per_row, 0, kMaxOwnSize);
  for (const auto& vector : own.vectors)
    require_range("The size of one of OwnTasks::vectors", vector.size, 1, kMaxOwnSize);
}

}  // namespace

void check_architecture(const family::Architecture& model, const std::string& model_type) {
  try {
    check_shape(model.shape);
    require(std::ssize(model.layers) == model.shape.layers, "Architecture::layers must have Shape::layers elements.");
    require(std::isfinite(model.norm_epsilon) && model.norm_epsilon >= 0,
            "Architecture::norm_epsilon must be finite and 0 or more.");
    require(std::isfinite(model.embedding_scale), "Architecture::embedding_scale must be finite.");
    for (const family::Layer& layer : model.layers) {
      check_attention(layer.attention, model.shape);
      check_projection("FeedForwardBlock::up", layer.feed_forward.up, layer.feed_forward.gated ? 2 : 1);
      check_projection("FeedForwardBlock::down", layer.feed_forward.down, 1);
      check_own_tasks(layer.after_attention);
      check_own_tasks(layer.after_feed_forward);
    }
  } catch (const InvalidArgument& error) {
    throw InvalidArgument(fmt::format("The family {} describes a model that cannot run. {}", model_type, error.what()));
  }
}

}  // namespace everkernel::detail
