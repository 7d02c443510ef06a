// DFlash, and DSpark, which adds a Markov head. Qwen3's layers draft a block of tokens in one pass. Their cache holds
// keys and values that are made from the target's states alone.
#include <fmt/core.h>

#include <algorithm>
#include <climits>
#include <cmath>
#include <string>
#include <utility>
#include <vector>

#include "runtime/model/drafters/drafters.hpp"
#include "runtime/model/families/families.hpp"

namespace everkernel {
namespace family {
namespace {

/// In a pass that follows, the residual stream becomes the context that all layers take their keys and values from.
struct DflashContext {
  int inputs;

  Build operator()(Declarations& declare) const {
    const Matrix project = declare.matrix({{"fc"}}, {{declare.shape().hidden}, inputs});
    return [project](StepBuilder& step, Value hidden) {
      return step.is_drafting() ? hidden : step.linear(project, step.kept("target"));
    };
  }
};

struct DflashLayer {
  AttentionBlock attention;
  Block feed_forward;
  bool is_causal;

  Build operator()(Declarations& declare) const {
    const Shape& shape = declare.shape();
    const int queries = shape.heads * shape.head_dim;
    const int keys = shape.kv_heads * shape.head_dim;
    const NormWeights context_norm = declare.norm({"hidden_norm"}, shape.hidden);
    const NormWeights input_norm = declare.norm(attention.norm, shape.hidden);
    const Matrix to_qkv = declare.matrix(attention.qkv, {{queries, keys, keys}, shape.hidden});
    const Matrix to_hidden = declare.matrix(attention.output, {{shape.hidden}, queries});
    const double gain = attention.rope.gain;
    const AttentionOptions options{
        .rope_frequencies = declare.constant(attention.rope.frequencies),
        .scale = static_cast<float>(gain * gain / std::sqrt(shape.head_dim)),
        .qk_norm = declare.vector({StoredVector{attention.query_norm.module + ".weight", {shape.head_dim}},
                                   StoredVector{attention.key_norm.module + ".weight", {shape.head_dim}}}),
        .both_ways = !is_causal};
    const Pages pages = declare.pages({shape.kv_heads, shape.head_dim, attention.window});
    return [=, rest = feed_forward(declare)](StepBuilder& step, Value hidden) {
      if (!step.is_drafting()) {
        step.append(pages, step.linear(to_qkv, hidden, {.norm = context_norm}), options);
        return hidden;
      }
      const Value attended = step.attention(pages, step.linear(to_qkv, hidden, {.norm = input_norm}), options);
      return rest(step, step.linear(to_hidden, attended, {.residual = hidden}));
    };
  }
};

/// The makers' own files keep a setting at the top or in `dflash_config`. The `speculators` package keeps them all at
/// the top, and the layers' in a config of their own.
class DflashSettings {
 public:
  explicit DflashSettings(const Setting& config) : config_(config) {}

  Setting operator[](const std::string& key) const {
    return config_["dflash_config"][key] ? config_["dflash_config"][key] : config_[key];
  }
  [[nodiscard]] bool is_from_speculators() const { return static_cast<bool>(config_["speculators_model_type"]); }
  [[nodiscard]] Setting layers() const { return is_from_speculators() ? config_["transformer_layer_config"] : config_; }

  /// Of the classes' names, or the package's name for the kind.
  [[nodiscard]] bool names(const std::string& part, const std::string& kind) const {
    if (is_from_speculators()) return config_["speculators_model_type"].text() == kind;
    const Setting classes = config_["architectures"];
    return classes && std::ranges::any_of(classes.elements(), [&](const Setting& each) {
             return each.text().find(part) != std::string::npos;
           });
  }
  [[nodiscard]] bool is_dspark() const { return names("DSpark", "dspark"); }

 private:
  Setting config_;
};

std::vector<int> read_target_states(const DflashSettings& settings, int own_layers, int layers) {
  if (const Setting count = settings["num_target_layers"]; count.integer(1, INT_MAX, layers) != layers) {
    count.refuse(fmt::format("the target has {} layers.", layers));
  }
  // The package counts the embeddings as a layer.
  const int skipped = settings.is_from_speculators() ? 0 : 1;
  const Setting ids = settings[skipped == 0 ? "aux_hidden_state_layer_ids" : "target_layer_ids"];
  std::vector<int> states;
  if (ids || skipped == 0) {
    for (const Setting& id : ids.elements()) states.push_back(id.integer(-skipped, layers - skipped) + skipped);
  } else if (own_layers == 1) {
    states.push_back(layers / 2 + 1);
  } else {
    for (int i = 0; i < own_layers; ++i) {
      states.push_back(static_cast<int>(std::nearbyint(1 + i * (layers - 4.0) / (own_layers - 1))) + 1);
    }
  }
  if (states.empty()) ids.refuse("must name a layer.");
  // The makers take them from transformers, which gives the last one after the norm.
  if (skipped == 1) std::ranges::replace(states, layers, kFinalState);
  return states;
}

void add_dflash_layers(const DflashSettings& settings, int context_width, Architecture& model) {
  const Setting config = settings.layers();
  const std::vector<bool> sliding = read_sliding_layers(config, model.shape, [](int /*layer*/) { return false; });
  const bool slides_causally = !settings["sliding_window_non_causal"].flag(false);
  std::vector<Block> blocks{DflashContext{context_width}};
  for (std::size_t i = 0; i < sliding.size(); ++i) {
    AttentionBlock attention = *model.blocks[2 * i].target<AttentionBlock>();
    if (sliding[i]) attention.window = config["sliding_window"].integer(kMaxDrafterTokens + 1, INT_MAX);
    const bool is_causal = settings["is_causal"].flag(sliding[i] && slides_causally);
    blocks.emplace_back(DflashLayer{std::move(attention), model.blocks[2 * i + 1], is_causal});
  }
  model.blocks = std::move(blocks);
}

Drafting read_drafting(const DflashSettings& settings, const Shape& own, const Shape& target) {
  Drafting drafting{.target_states = read_target_states(settings, own.layers, target.layers),
                    .mask_token = settings["mask_token_id"].integer(0, target.vocabulary - 1),
                    .drafts_from_anchor = settings["sample_from_anchor"].flag(settings.is_dspark())};
  const int first = drafting.drafts_from_anchor ? 0 : 1;
  const int block = settings["block_size"].integer(first + 1, INT_MAX, settings.is_from_speculators() ? 8 : 16);
  drafting.most_tokens = std::min(block - first, kMaxDrafterTokens);

  const int rank = settings["markov_rank"].integer(0, kLargestShape.hidden, settings.is_dspark() ? 256 : 0);
  if (rank % 8 != 0) settings["markov_rank"].refuse("only multiples of 8 are supported.");
  if (const Setting type = settings["markov_head_type"]; rank > 0 && type.text("vanilla") != "vanilla") {
    type.refuse("only the vanilla Markov head is supported.");
  }
  drafting.markov = {rank, "markov_head.markov_w1", "markov_head.markov_w2"};
  return drafting;
}

Drafter describe_dflash(const Setting& config, const HasTensor& has_tensor, const Shape& target) {
  const DflashSettings settings(config);
  const Setting layers = settings.layers();
  if (settings.names("DFlash2", "dflash2")) {
    config["architectures"].refuse("DFlash 2, with its convolutions and its selector, is not supported.");
  }
  if (layers["model_type"].text("qwen3") != "qwen3" && layers["model_type"].text() != "llama") {
    layers["model_type"].refuse("only a drafter with Qwen3's layers is supported.");
  }
  if (const Setting size = settings["target_hidden_size"]; size.integer(1, INT_MAX, target.hidden) != target.hidden) {
    size.refuse(fmt::format("the target's is {}.", target.hidden));
  }
  Architecture model = detail::describe_unbiased_llama(layers, {{.head_dim = 128, .context = 32768}}, "");
  detail::add_qwen3_attention(layers, model, "");
  if (model.shape.vocabulary != target.vocabulary) {
    layers["vocab_size"].refuse(fmt::format("the target's vocabulary has {} tokens.", target.vocabulary));
  }
  Drafting drafting = read_drafting(settings, model.shape, target);
  add_dflash_layers(settings, static_cast<int>(drafting.target_states.size()) * target.hidden, model);

  model.shape.vocabulary = settings["draft_vocab_size"].integer(1, target.vocabulary, target.vocabulary);
  const bool is_reduced = model.shape.vocabulary < target.vocabulary;
  if (is_reduced) drafting.token_offsets = "d2t";
  // The package puts the target's in the place of any that are saved.
  const bool may_have_own = !is_reduced && !settings.is_from_speculators();
  if (!may_have_own || !has_tensor("embed_tokens.weight")) model.embeddings.clear();
  if (!is_reduced && (!may_have_own || !has_tensor("lm_head.weight"))) model.head.clear();
  model.tied = false;
  model.embedding_scale = static_cast<float>(settings["input_embedding_scale"].number(-1e30, 1e30, 1));
  model.logit_scale = static_cast<float>(settings["output_multiplier"].number(-1e30, 1e30, 1));
  model.logit_cap = static_cast<float>(settings["final_logit_softcapping"].number(0, 1e30, 0));
  return {std::move(model), std::move(drafting)};
}

}  // namespace
}  // namespace family

DrafterFamily detail::dflash_family() {
  const auto recognizes = [](const family::Setting& config, const family::HasTensor& /*has_tensor*/) {
    const family::DflashSettings settings(config);
    return settings.is_dspark() || settings.names("DFlash", "dflash") || settings.names("DFlash2", "dflash2");
  };
  return {.recognizes = recognizes, .describe = family::describe_dflash};
}

}  // namespace everkernel
