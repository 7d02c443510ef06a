// What each family makes of its config. The values are those that transformers takes.
#include <cmath>

#include "runtime/checkpoint/files.hpp"
#include "runtime/model/config.hpp"
#include "tests/support/executors.hpp"

namespace everkernel::test {
namespace {

using ::testing::ElementsAre;

const std::string kSizes = R"("hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 3, "vocab_size": 9,
                              "num_attention_heads": 32, "max_position_embeddings": 8192, )";

detail::Config described(const std::string& type, const std::string& members, const family::HasTensor& has = {}) {
  const std::string text = '{' + members + (members.empty() ? "" : ", ") + R"("model_type": ")" + type + "\"}";
  return detail::describe_model(detail::Field::parse("config.json", text), {}, has);
}

std::vector<int> windows(const std::string& type, const std::string& members) {
  return described(type, kSizes + members).info.windows;
}

void expect_bad_setting(const std::string& type, const std::string& members, const std::string& text) {
  EXPECT_THAT([&] { described(type, members); }, refuses<CheckpointError>(text)) << members;
}

TEST(Families, MistralSlidesUnlessItsWindowIsNullOrCoversTheContext) {
  EXPECT_THAT(windows("mistral", R"("use_cache": true)"), ElementsAre(4096, 4096, 4096));
  EXPECT_THAT(windows("mistral", R"("sliding_window": null)"), ElementsAre(0, 0, 0));
  EXPECT_THAT(windows("mistral", R"("sliding_window": 8192)"), ElementsAre(0, 0, 0));
  expect_bad_setting("llama", kSizes + R"("sliding_window": 100)", "has no sliding window");
}

TEST(Families, QwenSlidesOnlyOnRequestAndInItsLaterLayers) {
  const std::string slides = R"("use_sliding_window": true, "sliding_window": 7, )";
  const std::string types = R"("layer_types": ["sliding_attention", "full_attention", "full_attention"])";
  for (const std::string type : {"qwen2", "qwen3"}) {
    EXPECT_THAT(windows(type, R"("sliding_window": 7, "max_window_layers": 0)"), ElementsAre(0, 0, 0));
    EXPECT_THAT(windows(type, slides + R"("max_window_layers": 1)"), ElementsAre(0, 7, 7));
    EXPECT_THAT(windows(type, slides + R"("max_window_layers": -1)"), ElementsAre(7, 7, 7));
    EXPECT_THAT(windows(type, slides + R"("max_window_layers": 1099511627776)"), ElementsAre(0, 0, 0));
    EXPECT_THAT(windows(type, slides + types), ElementsAre(7, 0, 0));
    expect_bad_setting(type, kSizes + types, R"("use_sliding_window" is missing)");
  }
}

TEST(Families, ReadOnlyTheBiasSettingsThatTheyHave) {
  const auto biases = [](const std::string& type, const std::string& members) {
    family::Architecture model = described(type, kSizes + members).architecture;
    const auto* attention = model.all<family::AttentionBlock>().back();
    const auto* feed_forward = model.all<family::FeedForwardBlock>().back();
    return std::vector{attention->qkv.bias, attention->output.bias, feed_forward->up.bias, feed_forward->down.bias};
  };
  const std::string odd = R"("attention_bias": 1, "mlp_bias": "yes")";
  EXPECT_THAT(biases("mistral", odd), ElementsAre(false, false, false, false));
  EXPECT_THAT(biases("qwen2", odd), ElementsAre(true, false, false, false));
  EXPECT_THAT(biases("qwen3", R"("attention_bias": true, "mlp_bias": true)"), ElementsAre(true, true, false, false));
  EXPECT_THAT(biases("llama", R"("mlp_bias": true)"), ElementsAre(false, false, true, true));
  expect_bad_setting("llama", kSizes + odd, "must be true or false");
}

TEST(Families, TakeTheFirstSpellingOfLlamasClass) {
  for (const char* type : {"llama", "mistral", "qwen2"}) {
    EXPECT_EQ(described(type, kSizes + R"("architectures": ["LLaMAForCausalLM"])").info.layers, 3);
  }
}

TEST(Families, HaveTheirOwnDefaultsForHeads) {
  EXPECT_EQ(described("mistral", kSizes + R"("head_dim": null)").info.kv_heads, 8);
  EXPECT_EQ(described("mistral", kSizes + R"("num_key_value_heads": null)").info.kv_heads, 32);
  EXPECT_EQ(described("qwen2", kSizes + R"("use_cache": true)").info.head_dim, 2);
  EXPECT_EQ(described("qwen3", kSizes + R"("use_cache": true)").info.head_dim, 128);
}

TEST(Families, GemmasTextConfigMayLeaveOutAllThatIsUsual) {
  const detail::Config config = described("gemma3", R"("text_config": {"hidden_size": 2560, "intermediate_size": 10240,
      "num_hidden_layers": 7, "rope_scaling": {"factor": 8.0, "rope_type": "linear"}, "sliding_window": 1024})");
  const ModelInfo& info = config.info;
  EXPECT_THAT((std::vector{info.heads, info.kv_heads, info.head_dim, info.vocabulary, info.context}),
              ElementsAre(8, 4, 256, 262208, 131072));
  EXPECT_THAT(info.windows, ElementsAre(1024, 1024, 1024, 1024, 1024, 0, 1024));
  family::Architecture model = config.architecture;
  const auto attentions = model.all<family::AttentionBlock>();
  EXPECT_TRUE(model.tied);
  EXPECT_EQ(attentions[0]->scale, 1.0 / 16);
  EXPECT_FLOAT_EQ(attentions[0]->rope.frequencies[64], 1 / std::sqrt(1e4F));
  EXPECT_FLOAT_EQ(attentions[5]->rope.frequencies[64], 1 / std::sqrt(1e6F) / 8);
}

TEST(Families, LongRopeEndsTheContextWhereItsFactorsWouldChange) {
  const auto context = [](const std::string& long_factor) {
    const std::string rope = R"("rope_scaling": {"type": "longrope", "short_factor": [1.5], "long_factor": )";
    return described("phi3", kSizes + rope + long_factor + '}').info.context;
  };
  EXPECT_EQ(context("[4]"), 4096);
  EXPECT_EQ(context("[1.5]"), 8192);
}

TEST(Families, Lfm2HasPagesOnlyForItsAttentionAndAStateForTheRest) {
  const ModelInfo info = described("lfm2", kSizes + R"("full_attn_idxs": [1], "block_ff_dim": 12288)").info;
  EXPECT_THAT(info.windows, ElementsAre(0));
  EXPECT_EQ(info.state_bytes, 2 * sizeof(float) * 2 * 64);
  EXPECT_EQ(info.ffn, 8192);
}

TEST(Families, KnowWhichStrayTensorsMatter) {
  const detail::Config gpt2 = described("gpt2", "", [](const std::string& name) { return name == "wpe.weight"; });
  EXPECT_TRUE(belongs_to_model(gpt2, "h.12.attn.c_attn.bias"));
  EXPECT_FALSE(belongs_to_model(gpt2, "h.0.attn.bias"));
  const detail::Config gemma = described("gemma3", "", [](const std::string&) { return true; });
  EXPECT_TRUE(belongs_to_model(gemma, "model.language_model.layers.26.mlp.up_proj.weight"));
  EXPECT_FALSE(belongs_to_model(gemma, "model.vision_tower.post_layernorm.weight"));
}

TEST(Families, RefuseNoSettingThatTransformersLeavesWithoutEffect) {
  EXPECT_EQ(described("gemma3_text", R"("attn_logit_softcapping": 50)").info.layers, 26);
  EXPECT_EQ(described("gemma3", R"("text_config": {"final_logit_softcapping": 30})").info.layers, 26);
  const detail::Config crossing = described("gpt2", R"("add_cross_attention": true, "architectures": ["GPT2Model"])");
  EXPECT_FALSE(belongs_to_model(crossing, "transformer.h.0.crossattention.q_attn.weight"));
  const std::string global = R"("layer_types": ["full_attention", "full_attention", "full_attention"])";
  EXPECT_THAT(windows("llama", R"("sliding_window": 100, )" + global), ElementsAre(0, 0, 0));
  EXPECT_THAT(windows("llama", R"("architectures": ["MistralForCausalLM"])"), ElementsAre(0, 0, 0));
}

TEST(Families, Gemma4EndsWithAFullLayerAndHasNoCacheForThoseThatShare) {
  EXPECT_THAT(windows("gemma4_text", R"("use_cache": true)"), ElementsAre(512, 512, 0));
  EXPECT_THAT(windows("gemma4_unified_text", R"("use_cache": true)"), ElementsAre(1024, 1024, 0));
  EXPECT_EQ(described("gemma4_text", R"("num_kv_shared_layers": 18)").info.windows.size(), 12);
}

TEST(Families, Gemma4RefusesByNameWhatItWouldComputeWrongly) {
  const auto expect_refused = [](const std::string& members, const std::string& text) {
    expect_bad_setting("gemma4_text", members, text);
  };
  expect_refused(R"("use_bidirectional_attention": "all")", "only causal attention");
  expect_refused(R"("global_head_dim": 300)", R"("global_head_dim" is 300)");
  expect_refused(R"("global_head_dim": 576)", R"("global_head_dim" is 576)");
  expect_refused(R"("num_attention_heads": 128)", "at most 64 heads");
  expect_refused(R"("attention_k_eq_v": true, "num_global_key_value_heads": 3)", "must divide the 8");
  expect_refused(R"("per_layer_config": {"05": {"head_dim": 512}})", "all layers of one kind");
  expect_refused(R"("per_layer_config": {"30": {}})", "no such layer");
  expect_refused(R"("per_layer_config": {"1": {"intermediate_size": 8}})", "intermediate_size");
  expect_refused(R"("num_kv_shared_layers": 25)", "none of its kind");
  expect_refused(R"("max_position_embeddings": 512)", "above the window of 512");
  expect_refused(R"("rope_parameters": {"rope_theta": 5})", "under sliding_attention");
  expect_refused(R"("rope_scaling": {"rope_type": "linear", "factor": 2})", "in rope_parameters");
  expect_refused(R"("hidden_size_per_layer_input": 12)", "multiples of 8");
  expect_refused(R"("vocab_size_per_layer_input": 100)", "at least vocab_size");
  expect_refused(R"("enable_moe_block": true)", R"("num_experts" is missing)");
}

TEST(Families, RefuseByNameWhatTheyWouldComputeWrongly) {
  expect_bad_setting("gemma2", R"("final_logit_softcapping": -3)", R"("final_logit_softcapping" is -3)");
  expect_bad_setting("phi3", R"("rope_scaling": {"type": "linear", "factor": 2})", "only default and longrope");
  expect_bad_setting("phi3", R"("rope_scaling": {"type": "su", "short_factor": [1]})", "must have 48 values");
  expect_bad_setting("phi3", R"("partial_rotary_factor": 0.01)", "partial_rotary_factor");
  expect_bad_setting("mistral3", R"("text_config": {"model_type": "llama"})", R"(model_type" is "llama")");
  expect_bad_setting("smollm3", R"("no_rope_layers": [1, 0])", "all 36 layers");
  expect_bad_setting("granite", R"("residual_multiplier": 0)", "residual_multiplier");
  expect_bad_setting("qwen3_5_text", R"("layer_types": ["sliding_attention"])", "only full_attention and linear");
  expect_bad_setting("qwen3_5_text", R"("linear_key_head_dim": 24)", "only multiples of 16");
  expect_bad_setting("qwen3_5_text", R"("linear_num_key_heads": 5)", "must divide the 32 value heads");
  expect_bad_setting("qwen3_5_text", R"("hidden_act": "gelu_new")", "only silu");
  expect_bad_setting("qwen3_5_text", R"("partial_rotary_factor": 0)", "an even number");
  expect_bad_setting("lfm2", R"("layer_types": ["mamba"])", "only full_attention and conv");
  expect_bad_setting("lfm2", R"("block_multiple_of": 3)", "it comes to 8193");
  expect_bad_setting("gemma3_text", R"("use_bidirectional_attention": true)", "use_bidirectional_attention");
  expect_bad_setting("gemma3_text", R"("rope_parameters": {"rope_theta": 5})", "under full_attention");
  expect_bad_setting("gemma3_text", R"("hidden_activation": "gelu")", R"("hidden_activation" is "gelu")");
  expect_bad_setting("gemma3_text", R"("layer_types": ["full_attention"])", "all 26 layers");
  expect_bad_setting("gemma3_text", R"("layer_types": ["chunked_attention"])", "chunked_attention");
  expect_bad_setting("gemma3_text", R"("sliding_window_pattern": 0)", "sliding_window_pattern");
  expect_bad_setting("gpt2", R"("sliding_window": 8)", "sliding_window");
  expect_bad_setting("gpt2", R"("activation_function": "relu")", R"("activation_function" is "relu")");
  expect_bad_setting("gpt2", R"("n_head": 25)", R"("n_head" is 25)");
  expect_bad_setting("gpt2", R"("architectures": ["GPT2ForTokenClassification"])", "generate text");
  expect_bad_setting("qwen3", kSizes + R"("is_causal": false)", "is_causal");
  expect_bad_setting("qwen3", kSizes + R"("per_layer_config": {"0": {"head_dim": 8}})", "per_layer_config");
}

}  // namespace
}  // namespace everkernel::test
