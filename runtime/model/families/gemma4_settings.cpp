#include "runtime/model/families/gemma4_settings.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <climits>
#include <string>

#include "kernels/attention/cache_layout.hpp"
#include "runtime/model/families/rope.hpp"

namespace everkernel::detail {
namespace {

using family::PagedKv;
using family::Setting;
using family::Shape;

/// `kv` has the values for null.
void read_layer_heads(const Setting& kv_heads, const Setting& head_dim, const Shape& shape, PagedKv& kv) {
  kv.kv_heads = kv_heads.integer(1, shape.heads, kv.kv_heads);
  if (shape.heads % kv.kv_heads != 0) kv_heads.refuse(fmt::format("must divide the {} attention heads.", shape.heads));
  kv.head_dim = head_dim.integer(2, kLargestSlicedHead, kv.head_dim);
  const bool is_sliced = kv.head_dim > kLargestWholeHead;
  if (kv.head_dim % (is_sliced ? kSlicedHeadStep : 2) != 0 || shape.heads * kv.head_dim % 8 != 0 ||
      (is_sliced && shape.heads > kMostSlicedHeads)) {
    head_dim.refuse(
        fmt::format("{} heads of size {} are not supported: the size must be even, and all heads together "
                    "a multiple of 8. Above 256 it must be a multiple of 64, with at most 64 heads.",
                    shape.heads, kv.head_dim));
  }
}

void apply_layer_settings(const Setting& layers, const Shape& shape, std::vector<NormedAttentionBlock>& blocks) {
  if (!layers) return;
  for (const std::string& index : layers.keys()) {
    const Setting own = layers[index];
    std::size_t layer = 0;
    const auto [end, error] = std::from_chars(index.data(), index.data() + index.size(), layer);
    if (error != std::errc() || end != index.data() + index.size() || layer >= blocks.size()) {
      own.refuse("there is no such layer.");
    }
    for (const std::string& key : own.keys()) {
      if (key == "head_dim" || key == "num_key_value_heads" || key == "skip") continue;
      own[key].refuse("a layer can have only a head_dim and a num_key_value_heads of its own.");
    }
    read_layer_heads(own["num_key_value_heads"], own["head_dim"], shape, blocks[layer].kv);
  }
}

// The `proportional` kind turns the fastest pairs of a whole head, and leaves the others still.
family::Rope read_gemma4_rope(const Setting& config, Shape shape, const PagedKv& kv) {
  const bool slides = kv.window > 0;
  const std::string type = slides ? "sliding_attention" : "full_attention";
  const Setting all = config["rope_parameters"];
  if (const Setting old = config["rope_scaling"]) old.refuse("this family needs its settings in rope_parameters.");
  if (all && !all[type]) all.refuse(fmt::format("this family needs them under {}.", type));
  const Setting own = all[type];
  const auto setting = [&](const std::string& key) { return (own[key] || !all ? own : config)[key]; };

  shape.head_dim = kv.head_dim;
  const double theta = all ? setting("rope_theta").number(2, 1e30) : slides ? 1e4 : 1e6;
  const bool is_proportional = all ? own["rope_type"].text("") == "proportional" : !slides;
  if (!is_proportional) return read_rope(config, shape, type, theta);
  const double part = setting("partial_rotary_factor").number(0, 1, all ? 1 : 0.25);
  const RopeSettings rope{.theta = theta, .scaling = RopeScaling::linear, .factor = own["factor"].number(1e-3, 1e9, 1)};
  std::vector<float> frequencies = rope_frequencies(rope, kv.head_dim);
  std::fill(frequencies.begin() + static_cast<int>(part * kv.head_dim / 2), frequencies.end(), 0.0F);
  return {frequencies};
}

/// The last `count` layers each take the keys and values of the last one of their kind before them.
void share_keys_and_values(const Setting& count, std::vector<NormedAttentionBlock>& blocks) {
  const auto first = blocks.end() - count.integer(0, static_cast<int>(blocks.size()) - 1, 0);
  for (auto block = first; block != blocks.end(); ++block) {
    const auto is_alike = [&](const NormedAttentionBlock& other) { return other.kv.window == block->kv.window; };
    const auto source = std::find_if(std::make_reverse_iterator(first), blocks.rend(), is_alike);
    if (source == blocks.rend()) count.refuse("one of those layers has none of its kind before them all.");
    block->kv.name = source->kv.name = block->kv.window > 0 ? "sliding_attention" : "full_attention";
    block->source = KvSource::earlier;
  }
}

void check_layer_caches(const Setting& config, const Shape& shape, const std::vector<NormedAttentionBlock>& blocks) {
  for (const NormedAttentionBlock& block : blocks) {
    const auto has_other_heads = [&](const NormedAttentionBlock& other) {
      return other.kv.kv_heads != block.kv.kv_heads || other.kv.head_dim != block.kv.head_dim;
    };
    const auto window_of = [](const NormedAttentionBlock& other) { return other.kv.window; };
    if (has_other_heads(*std::ranges::find(blocks, block.kv.window, window_of))) {
      config["per_layer_config"].refuse("all layers of one kind must have the same heads.");
    }
    // Such a layer would share its cache with the full ones.
    if (block.kv.window >= shape.context && has_other_heads(blocks.back())) {
      config["max_position_embeddings"].refuse(fmt::format("must be above the window of {}.", block.kv.window));
    }
  }
}

}  // namespace

std::vector<NormedAttentionBlock> read_gemma4_attentions(const Setting& config, const Shape& shape, int usual_window) {
  if (const Setting both_ways = config["use_bidirectional_attention"]; both_ways.text("vision") != "vision") {
    both_ways.refuse("only causal attention is supported.");
  }
  std::vector<bool> sliding = read_sliding_layers(config, shape, [](int layer) { return (layer + 1) % 6 != 0; });
  sliding.back() = false;  // As transformers does, whatever the list says.

  // transformers reads the two global_ settings only without a per_layer_config, and writes only the latter.
  const Setting per_layer = config["per_layer_config"];
  const bool keys_as_values = config["attention_k_eq_v"].flag(false);
  const PagedKv local{shape.kv_heads, shape.head_dim, config["sliding_window"].integer(1, INT_MAX, usual_window)};
  PagedKv global{shape.kv_heads, per_layer.is_present() ? shape.head_dim : kLargestSlicedHead};
  if (!per_layer.is_present()) {
    read_layer_heads(config[keys_as_values ? "num_global_key_value_heads" : "num_key_value_heads"],
                     config["global_head_dim"], shape, global);
  }

  const bool has_bias = config["attention_bias"].flag(false);
  std::vector<NormedAttentionBlock> blocks;
  blocks.reserve(sliding.size());
  for (const bool slides : sliding) {
    blocks.push_back({.bias = has_bias,
                      .kv = slides ? local : global,
                      .source = keys_as_values && !slides ? KvSource::keys_as_values : KvSource::own});
  }
  apply_layer_settings(per_layer, shape, blocks);
  check_layer_caches(config, shape, blocks);
  share_keys_and_values(config["num_kv_shared_layers"], blocks);
  for (NormedAttentionBlock& block : blocks) block.rope = read_gemma4_rope(config, shape, block.kv);
  return blocks;
}

}  // namespace everkernel::detail
