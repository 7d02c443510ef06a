// The head for multi-token prediction inside a Qwen3.5 checkpoint: one more layer, which takes a token's embedding and
// the final state that chose the token. While it drafts, its own final state stands in for the target's.
#include <string>
#include <utility>

#include "runtime/model/drafters/drafters.hpp"
#include "runtime/model/families/families.hpp"

namespace everkernel {
namespace family {
namespace {

struct MtpLayer {
  Block attention;
  Block feed_forward;
  Norm final_norm;

  Build operator()(Declarations& declare) const {
    const int width = declare.shape().hidden;
    const NormWeights token_norm = declare.norm({"mtp.pre_fc_norm_embedding", NormKind::rms_plus_one}, width);
    const NormWeights state_norm = declare.norm({"mtp.pre_fc_norm_hidden", NormKind::rms_plus_one}, width);
    const Matrix project = declare.matrix({{"mtp.fc"}}, {{width}, 2 * width});
    const Build attend = attention(declare);
    const Build rest = feed_forward(declare);
    const NormWeights last_norm = declare.norm(final_norm, width);
    const State latest = declare.state(sizeof(float) * width);
    return [=](StepBuilder& step, Value embedding) {
      const Value state = step.is_drafting() ? recall(step, latest, width) : delay(step, latest, step.kept("target"));
      const Value joined = join_columns(step, {step.norm(token_norm, embedding), step.norm(state_norm, state)});
      const Value attended = attend(step, step.linear(project, joined));
      if (!step.is_drafting()) return attended;
      const Value hidden = rest(step, attended);
      remember(step, latest, step.norm(last_norm, hidden));
      return hidden;
    };
  }
};

Drafter describe_mtp(const Setting& config, const HasTensor& has_tensor, const Shape& /*target*/) {
  const Setting text = config["text_config"] ? config["text_config"] : config;
  const bool has_experts = config["model_type"].text().starts_with("qwen3_5_moe");
  Architecture model = detail::describe_qwen3_5_attention(text, "mtp.", has_experts, has_tensor);
  model.all<AttentionBlock>().front()->only_appends_when_following = true;
  model.blocks = {MtpLayer{model.blocks[0], model.blocks[1], model.final_norm}};
  model.shape.layers = 1;
  model.embeddings.clear();
  model.head.clear();
  model.tied = false;
  // Some have a copy of the embeddings, or further layers, which the first does without.
  model.ignored_tensors = {"mtp.embed_tokens.", ".rotary_emb."};
  for (int layer = 1; layer < text["mtp_num_hidden_layers"].integer(0, kLargestShape.layers, 1); ++layer) {
    model.ignored_tensors.push_back(detail::layer_prefix(layer, "mtp."));
  }
  // It reads all its weights, and the head, for each token.
  return {std::move(model), {.target_states = {kFinalState}, .lags = true, .format = Quantization::int4}};
}

}  // namespace
}  // namespace family

DrafterFamily detail::qwen3_5_mtp_family() {
  const auto recognizes = [](const family::Setting& config, const family::HasTensor& has_tensor) {
    return config["model_type"].text("").starts_with("qwen3_5") && has_tensor("mtp.fc.weight");
  };
  return {.lies_in_target = true, .recognizes = recognizes, .describe = family::describe_mtp};
}

}  // namespace everkernel
