// Family: what turns a config.json into layers and tensor names. docs/families.md shows how to add one.
#pragma once

#include <everkernel/attention_row.hpp>
#include <everkernel/gemm.hpp>
#include <everkernel/setting.hpp>

#include <functional>
#include <string>
#include <vector>

namespace everkernel {
namespace family {

struct Shape {
  int hidden = 0;  ///< A multiple of 8.
  int layers = 0;
  int heads = 0;
  int kv_heads = 0;  ///< Divides `heads`.
  int head_dim = 0;  ///< Even, and all heads together a multiple of 8.
  int ffn = 0;       ///< A multiple of 8.
  int vocabulary = 0;
  int context = 0;
};

/// The most that each size may be. A float tells no more positions apart than this context has.
inline constexpr Shape kLargestShape{1 << 16, 1024, 256, 256, 256, 1 << 18, 1 << 22, 1 << 24};

enum class NormKind : std::uint8_t {
  rms,
  rms_plus_one,  ///< Its gains are stored less one.
  layer,         ///< LayerNorm, with a bias.
};

/// A module is a tensor's name without ".weight" or ".bias". Without a module there is no norm.
struct Norm {
  std::string module{};
  NormKind kind = NormKind::rms;
};

struct Projection {
  /// Their outputs, side by side: queries, keys and values, or gate and up. One module may also hold all parts.
  std::vector<std::string> modules{};
  bool bias = false;
  bool transposed = false;  ///< Stored as [inputs][outputs].
};

struct Rope {
  std::vector<float> frequencies{};  ///< As in `Attention`. Empty for no RoPE.
  double gain = 1;                   ///< Multiplies queries and keys alike.
};

/// hidden += output_norm(output(attention(qkv(norm(hidden)))))
struct AttentionBlock {
  Norm norm{};
  Projection qkv{};
  Norm query_norm{};  ///< An RMSNorm of each head, before RoPE. Give this and the next, or neither.
  Norm key_norm{};
  Rope rope{};
  double scale = 0;  ///< Multiplies the scores; 0 for 1 / sqrt(head_dim).
  int window = 0;    ///< How many tokens each one sees, itself included; 0 for all.
  Projection output{};
  Norm output_norm{};
};

/// hidden += output_norm(down(activation(up(norm(hidden)))))
struct FeedForwardBlock {
  Norm norm{};
  Projection up{};
  bool gated = true;  ///< `up` has two parts, and the activation of the first multiplies the second.
  Activation activation = Activation::silu;
  Projection down{};
  Norm output_norm{};
};

/// What a family's own tasks may use in one forward step.
struct Step {
  int rows;
  Span<float> hidden;                  ///< [rows][hidden]: the residual stream.
  Span<const AttentionRow> sequences;  ///< [rows]
  Span<const std::int32_t> live_rows;  ///< As in `ForwardStep`, so perhaps empty.
  Span<void> scratch;                  ///< Aligned to 16 bytes. It keeps nothing between layers.
  std::vector<Span<const float>> vectors;
};

struct OwnTasks {
  struct Vector {
    std::string tensor;
    int size;
  };
  std::vector<Vector> vectors{};  ///< Tensors to load as fp32, for `Step::vectors`.
  int scratch_bytes_per_row = 0;  ///< At most 2^24.
  /// Called by each Model::forward, on its thread.
  std::function<std::vector<Task>(const Step& step)> make{};
};

struct Layer {
  AttentionBlock attention{};
  OwnTasks after_attention{};
  FeedForwardBlock feed_forward{};
  OwnTasks after_feed_forward{};
};

struct Architecture {
  Shape shape{};
  float norm_epsilon = 1e-5F;
  std::string embeddings{};
  float embedding_scale = 1;
  std::string positions{};  ///< A table of [context][hidden] that is added to the embeddings. Optional.
  std::vector<Layer> layers{};
  Norm final_norm{};
  std::string head{};
  bool tied = false;  ///< The embeddings are the head too, unless the checkpoint has a head that differs.
  /// Rounds fp32 weights to fp16 instead of bf16, for a model that needs the precision more than the range.
  bool prefers_fp16 = false;
  /// A tensor that lies among the model's own and has no place in it is an error, unless its name has one of these.
  std::vector<std::string> ignored_tensors{};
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

/// Llama, which most families differ from in a few details.
Architecture describe_llama(const Setting& config, const Shape& defaults = {.context = 2048});

}  // namespace family

struct Family {
  std::string model_type;
  /// The names that config.json may list under "architectures".
  std::vector<std::string> architectures;
  /// Refuses, with Setting::refuse, whatever the Architecture would compute wrongly.
  std::function<family::Architecture(const family::Setting& config, const family::HasTensor& has_tensor)> describe;
};

}  // namespace everkernel
