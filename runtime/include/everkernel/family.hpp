// Family: what turns a config.json into a list of blocks. docs/families.md shows how to add one.
#pragma once

#include <everkernel/declarations.hpp>
#include <everkernel/setting.hpp>
#include <everkernel/step_builder.hpp>

#include <functional>
#include <string>
#include <vector>

namespace everkernel {
namespace family {

/// Adds a block's operations to a step. It takes the residual stream, [rows][Shape::hidden] of fp32, and returns the
/// next. It may be called at any time, for steps that never run too.
using Build = std::function<Value(StepBuilder& step, Value hidden)>;

/// Declares the block's tensors and state, and returns how to build it.
using Block = std::function<Build(Declarations& declare)>;

struct Rope {
  /// Radians per position, for each pair of elements that turns. With n of them, element i < n of a head turns with
  /// element i + n, and those from 2n on stay. Empty for no RoPE.
  std::vector<float> frequencies{};
  double gain = 1;  ///< Multiplies the elements that turn, in queries and keys alike.
};

/// Multiplies the query at a position by 1 + rate * log(1 + floor(position / period)).
struct QueryGrowth {
  double rate = 0;
  int period = 1;
};

/// hidden += output_norm(output(attention(qkv(norm(hidden)))))
struct AttentionBlock {
  Norm norm{};
  Projection qkv{};
  Norm query_norm{};  ///< An RMSNorm of each head, before RoPE. Give this and the next, or neither.
  Norm key_norm{};
  bool norms_span_heads = false;  ///< Those two are each one norm over all heads instead.
  Rope rope{};
  QueryGrowth query_growth{};
  double scale = 0;     ///< Multiplies the scores; 0 for 1 / sqrt(head_dim).
  double soft_cap = 0;  ///< Scores become soft_cap * tanh(score / soft_cap); 0 for no cap.
  int window = 0;       ///< How many tokens each one sees, itself included; 0 for all.
  Projection output{};
  Norm output_norm{};
  /// In `qkv`, each head's queries are followed by as many gates, whose sigmoids multiply that head's output.
  bool gated = false;
  std::string sinks{};  ///< Optional: a tensor with a score for each head, which takes part in its softmax.
  /// For a drafter's last attention: in a pass that follows the target, it only fills its pages.
  bool only_appends_when_following = false;

  Build operator()(Declarations& declare) const;
};

/// hidden += output_norm(down(activation(up(norm(hidden)))))
struct FeedForwardBlock {
  Norm norm{};
  Projection up{};
  bool gated = true;  ///< `up` has two parts, and the activation of the first multiplies the second.
  Activation activation = Activation::silu;
  Projection down{};
  Norm output_norm{};

  Build operator()(Declarations& declare) const;
};

struct Architecture {
  Shape shape{};
  float norm_epsilon = 1e-5F;
  std::string embeddings{};
  float embedding_scale = 1;
  std::string positions{};  ///< A table of [context][hidden] that is added to the embeddings. Optional.
  std::vector<Block> blocks{};
  Norm final_norm{};
  std::string head{};
  bool tied = false;      ///< The embeddings are the head too, unless the checkpoint has a head that differs.
  float logit_scale = 1;  ///< Multiplies the logits.
  float logit_cap = 0;    ///< They then become logit_cap * tanh(logit / logit_cap); 0 for no cap.
  /// Rounds fp32 weights to fp16 instead of bf16, for a model that needs the precision more than the range.
  bool prefers_fp16 = false;
  /// A tensor that lies among the model's own and has no place in it is an error, unless its name has one of these.
  std::vector<std::string> ignored_tensors{};

  /// The blocks of one kind, in their order, to be changed in place.
  template <class Kind>
  std::vector<Kind*> all() {
    std::vector<Kind*> found;
    for (Block& block : blocks) {
      if (Kind* kind = block.target<Kind>()) found.push_back(kind);
    }
    return found;
  }
};

using HasTensor = std::function<bool(const std::string& name)>;

/// The sizes under their usual keys. One that `defaults` leaves 0 is required, or follows from the others.
Shape read_shape(const Setting& config, const Shape& defaults = {});

/// From `rope_parameters`, or `rope_theta` and `rope_scaling`. Give a `layer_type` if each has settings of its own.
Rope read_rope(const Setting& config, const Shape& shape, const std::string& layer_type = "", double theta = 10000);

Activation read_activation(const Setting& name, Activation fallback);

/// Whether `layer_types` has each layer slide. Where it is null, `fallback` says so for a layer's index.
std::vector<bool> read_sliding_layers(const Setting& config, const Shape& shape,
                                      const std::function<bool(int layer)>& fallback);

/// Llama, which most families differ from in a few details: an AttentionBlock and a FeedForwardBlock for each layer.
Architecture describe_llama(const Setting& config, const Shape& defaults = {.context = 2048});

}  // namespace family

struct Family {
  std::string model_type;
  /// The names that config.json may list under "architectures".
  std::vector<std::string> architectures;
  /// Refuses, with Setting::refuse, whatever the Architecture would compute wrongly.
  std::function<family::Architecture(const family::Setting& config, const family::HasTensor& has_tensor)> describe;
  /// `describe` reads `per_layer_config` and `num_kv_shared_layers`, which are otherwise refused if they matter.
  bool reads_layer_settings = false;
};

}  // namespace everkernel
