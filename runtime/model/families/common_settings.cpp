// The settings that most families spell alike.
#include <everkernel/family.hpp>

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <climits>

#include "runtime/model/families/families.hpp"

namespace everkernel::family {
namespace {

int read_size(const Setting& setting, int most, int fallback, int multiple = 1) {
  const int size = setting.integer(1, most, fallback > 0 ? std::optional(fallback) : std::nullopt);
  if (size % multiple != 0) setting.refuse(fmt::format("only multiples of {} are supported.", multiple));
  return size;
}

}  // namespace

Shape read_shape(const Setting& config, const Shape& defaults) {
  const Shape& most = kLargestShape;
  Shape shape{.hidden = read_size(config["hidden_size"], most.hidden, defaults.hidden, 8),
              .layers = read_size(config["num_hidden_layers"], most.layers, defaults.layers),
              .heads = read_size(config["num_attention_heads"], most.heads, defaults.heads),
              .ffn = read_size(config["intermediate_size"], most.ffn, defaults.ffn, 8),
              .vocabulary = read_size(config["vocab_size"], most.vocabulary, defaults.vocabulary),
              .context = read_size(config["max_position_embeddings"], most.context, defaults.context)};

  // Null means one for each head even in a family that has another default.
  const Setting kv_heads = config["num_key_value_heads"];
  const bool grouped = !kv_heads.is_present() && defaults.kv_heads > 0 && shape.heads % defaults.kv_heads == 0;
  shape.kv_heads = read_size(kv_heads, most.kv_heads, grouped ? defaults.kv_heads : shape.heads);
  if (shape.heads % shape.kv_heads != 0) {
    kv_heads.refuse(fmt::format("must divide the {} attention heads.", shape.heads));
  }

  const Setting head_dim = config["head_dim"];
  shape.head_dim =
      read_size(head_dim, most.hidden, defaults.head_dim > 0 ? defaults.head_dim : shape.hidden / shape.heads);
  if (shape.head_dim > most.head_dim || shape.head_dim % 2 != 0 || shape.heads * shape.head_dim % 8 != 0) {
    head_dim.refuse(
        fmt::format("{} heads of size {} are not supported: the size must be even and from 2 to {}, and all heads "
                    "together a multiple of 8.",
                    shape.heads, shape.head_dim, most.head_dim));
  }
  return shape;
}

Activation read_activation(const Setting& name, Activation fallback) {
  // transformers has five ways of writing the one formula.
  constexpr std::array<std::string_view, 5> kTanhGelus{"gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast",
                                                       "gelu_accurate"};
  if (!name) return fallback;
  const std::string text = name.text();
  if (text == "silu" || text == "swish") return Activation::silu;
  if (std::ranges::count(kTanhGelus, text) > 0) return Activation::gelu_tanh;
  name.refuse("only silu and the tanh form of GELU (gelu_new, gelu_pytorch_tanh) are supported.");
}

std::vector<bool> read_sliding_layers(const Setting& config, const Shape& shape,
                                      const std::function<bool(int layer)>& fallback) {
  std::vector<bool> sliding;
  const Setting types = config["layer_types"];
  if (!types) {
    for (int layer = 0; layer < shape.layers; ++layer) sliding.push_back(fallback(layer));
    return sliding;
  }
  for (const Setting& type : types.elements()) {
    sliding.push_back(type.text() == "sliding_attention");
    if (!sliding.back() && type.text() != "full_attention") {
      type.refuse("only full_attention and sliding_attention are supported.");
    }
  }
  if (std::ssize(sliding) != shape.layers) types.refuse(fmt::format("must list all {} layers.", shape.layers));
  return sliding;
}

}  // namespace everkernel::family

namespace everkernel::detail {

std::string layer_prefix(std::size_t layer, const std::string& prefix) {
  return prefix + "layers." + std::to_string(layer) + '.';
}

void read_attention_bias(const family::Setting& config, family::Architecture& model) {
  const bool bias = config["attention_bias"].flag(false);
  for (auto* block : model.all<family::AttentionBlock>()) block->qkv.bias = block->output.bias = bias;
}

void read_mlp_bias(const family::Setting& config, family::Architecture& model) {
  const bool bias = config["mlp_bias"].flag(false);
  for (auto* block : model.all<family::FeedForwardBlock>()) block->up.bias = block->down.bias = bias;
}

void set_windows(family::Architecture& model, const std::vector<bool>& sliding, int window) {
  const auto attentions = model.all<family::AttentionBlock>();
  for (std::size_t i = 0; i < attentions.size(); ++i) attentions[i]->window = sliding[i] ? window : 0;
}

void set_one_window(const family::Setting& config, family::Architecture& model, int window) {
  // transformers would follow the list in its cache, though not in a prompt.
  const std::vector<bool> all(model.shape.layers, window > 0);
  if (read_sliding_layers(config, model.shape, [&](int layer) { return all[layer]; }) != all) {
    config["layer_types"].refuse("in this family all layers slide if there is a window, and otherwise none.");
  }
  set_windows(model, all, window);
}

void refuse_windows(const family::Setting& config, const family::Shape& shape) {
  const std::vector<bool> sliding = read_sliding_layers(config, shape, [](int) { return true; });
  if (std::ranges::count(sliding, true) == 0) return;
  const family::Setting window = config[config["sliding_window"] ? "sliding_window" : "attention_chunk_size"];
  if (window.integer(1, INT_MAX, INT_MAX) < shape.context) {
    window.refuse("this family has no sliding window. Remove the setting, or make a Llama a Mistral.");
  }
}

TextModelNames::TextModelNames(const family::HasTensor& has_tensor)
    : prefix(has_tensor("model.language_model.norm.weight") ? "model.language_model." : "language_model.model.") {}

void TextModelNames::complete(family::Architecture& model) const {
  if (prefix.starts_with("language_model.")) model.head = "language_model.lm_head";
  model.ignored_tensors.insert(model.ignored_tensors.end(), {"vision_tower.", "multi_modal_projector."});
}

}  // namespace everkernel::detail
