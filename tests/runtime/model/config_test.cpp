#include "runtime/model/config.hpp"

#include <everkernel/error.hpp>

#include "tests/support/checkpoint.hpp"
#include "tests/support/executors.hpp"

namespace everkernel::test {
namespace {

using ::testing::ElementsAre;

detail::Config edited(const std::string& members, const std::vector<std::string>& removed = {}) {
  const TinyCheckpoint checkpoint({.layers = 1});
  checkpoint.edit_config(members, removed);
  return detail::read_config(checkpoint.folder());
}

const family::Rope& first_rope(const detail::Config& config) {
  return config.architecture.blocks[0].target<family::AttentionBlock>()->rope;
}

void expect_bad_config(const std::string& members, const std::string& text) {
  EXPECT_THAT([&] { edited(members); }, refuses<CheckpointError>(text)) << members;
}

// The values are those of transformers' LlamaRotaryEmbedding, for heads of 12, a theta of 1000 and a context of 256.
void expect_rope(const std::string& settings, const std::vector<double>& frequencies, double gain) {
  for (const detail::Config& config :
       {edited(R"({"rope_scaling": {)" + settings + "}}"),
        edited(R"({"rope_parameters": {"rope_theta": 1e3, )" + settings + "}}", {"rope_theta"})}) {
    const auto& [actual, actual_gain] = first_rope(config);
    ASSERT_EQ(actual.size(), frequencies.size());
    for (std::size_t i = 0; i < actual.size(); ++i) EXPECT_NEAR(actual[i] / frequencies[i], 1, 1e-6) << settings;
    EXPECT_NEAR(actual_gain, gain, 1e-6) << settings;
  }
}

TEST(ModelConfig, EveryKindOfRopeAgreesWithTransformersInBothSpellings) {
  expect_rope(R"("rope_type": "default")", {1, 0.3162278, 0.1, 0.03162278, 0.01, 0.003162278}, 1);
  expect_rope(R"("type": "linear", "factor": 4)", {0.25, 0.07905694, 0.025, 0.007905695, 0.0025, 0.0007905695}, 1);
  expect_rope(R"("rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
                 "original_max_position_embeddings": 128)",
              {1, 0.3162278, 0.04275117, 0.003952847, 0.00125, 0.0003952848}, 1);
  expect_rope(R"("rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 1,
                 "original_max_position_embeddings": 128)",
              {1, 0.3162278, 0.1, 0.003952847, 0.00125, 0.0003952848}, 1);
  expect_rope(R"("rope_type": "yarn", "factor": null, "original_max_position_embeddings": 64)",
              {1, 0.2371708, 0.05, 0.007905695, 0.0025, 0.0007905695}, 1.1386294);
  expect_rope(R"("rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64, "beta_fast": 4,
                 "beta_slow": 0.5, "truncate": false, "mscale": 2, "mscale_all_dim": 0.5)",
              {1, 0.2915256, 0.05066439, 0.007905695, 0.0025, 0.0007905695}, 1.1944649);
  expect_rope(R"("rope_type": "yarn", "factor": 2, "attention_factor": 1.5)",
              {1, 0.2766993, 0.075, 0.01976424, 0.005, 0.001581139}, 1.5);
}

TEST(ModelConfig, RopeSettingsThatTransformersDoesNotReadLeaveItPlain) {
  const std::vector<double> plain{1, 0.3162278, 0.1, 0.03162278, 0.01, 0.003162278};
  for (const char* settings :
       {R"("factor": 8)", R"("factor": "high")", R"("partial_rotary_factor": 0.5)", R"("type": "dynamic", "factor": 2)",
        R"("full_attention": null)", R"("sliding_attention": {"rope_theta": 5})"}) {
    expect_rope(settings, plain, 1);
  }
  const detail::Config overridden =
      edited(R"({"rope_scaling": {"type": "default"}, "rope_parameters": {"full_attention": {"rope_theta": 5}}})");
  EXPECT_FLOAT_EQ(first_rope(overridden).frequencies[2], 0.1F);
}

TEST(ModelConfig, ALayerMayHaveSettingsOfItsOwnIfTheyChangeNothing) {
  for (const std::string layer : {"{}", R"({"intermediate_size": 72.0})", R"({"skip": ["mlp"]})"}) {
    EXPECT_EQ(edited(R"({"per_layer_config": {"0": )" + layer + "}}").info.ffn, 72);
  }
  expect_bad_config(R"({"per_layer_config": {"0": {"rms_norm_eps": 0.1}}})", R"(0.rms_norm_eps" is 0.1)");
}

TEST(ModelConfig, AbsentAndNullSettingsTakeTheDefaultsOfTransformers) {
  const std::vector<std::string> keys{"head_dim",   "num_key_value_heads",     "rope_theta",   "rope_scaling",
                                      "hidden_act", "max_position_embeddings", "rms_norm_eps", "tie_word_embeddings",
                                      "mlp_bias",   "quantization_config",     "eos_token_id", "architectures"};
  std::string nulls;
  for (const std::string& key : keys) nulls.append("\"").append(key).append("\": null, ");
  const std::string size = R"("hidden_size": 48.0})";
  const std::vector<detail::Config> configs{edited('{' + nulls + size), edited('{' + size, keys)};
  for (const detail::Config& config : configs) {
    EXPECT_EQ(config.info.head_dim, 8);
    EXPECT_EQ(config.info.kv_heads, 6);
    EXPECT_EQ(config.info.context, 2048);
    const family::Architecture& model = config.architecture;
    EXPECT_FLOAT_EQ(first_rope(config).frequencies[1], 0.1F);
    EXPECT_EQ(model.norm_epsilon, 1e-6F);
    EXPECT_FALSE(model.tied || model.blocks[1].target<family::FeedForwardBlock>()->up.bias);
    EXPECT_THAT(config.info.eos_ids, ElementsAre());
  }
}

TEST(ModelConfig, EndIdsAreMergedWithThoseOfTheGenerationConfig) {
  const TinyCheckpoint checkpoint;
  checkpoint.edit_config(R"({"eos_token_id": 2})");
  EXPECT_THAT(Model::inspect(checkpoint.folder()).eos_ids, ElementsAre(2));
  checkpoint.write("generation_config.json", R"({"eos_token_id": [7, 2, 128001]})");
  EXPECT_THAT(Model::inspect(checkpoint.folder()).eos_ids, ElementsAre(2, 7));
}

TEST(ModelConfig, RefusesByNameWhatWouldBeComputedWrongly) {
  expect_bad_config(R"({"model_type": "bert"})", R"("model_type" is "bert")");
  expect_bad_config(R"({"architectures": ["LlamaForSequenceClassification"]})", "LlamaForSequenceClassification");
  expect_bad_config(R"({"hidden_act": "gelu"})", R"("hidden_act" is "gelu")");
  expect_bad_config(R"({"partial_rotary_factor": 0.5, "rope_scaling": {"type": "dynamic"}})", "partial_rotary_factor");
  expect_bad_config(R"({"rope_parameters": {"partial_rotary_factor": 0.5, "type": "yarn"}})", "partial_rotary_factor");
  expect_bad_config(R"({"configuration_files": ["config.4.0.0.json"]})", "configuration_files");
  expect_bad_config(R"({"num_kv_shared_layers": 1})", "num_kv_shared_layers");
  expect_bad_config(R"({"attention_chunk_size": 16})", "attention_chunk_size");
  expect_bad_config(R"({"rope_parameters": {"rope_type": "longrope"}})", "longrope");
  expect_bad_config(R"({"rope_parameters": {"full_attention": {"rope_theta": 5}}})", "each kind of layer");
}

TEST(ModelConfig, RefusesByNameAValueThatMakesNoSense) {
  expect_bad_config(R"({"hidden_size": null})", R"("hidden_size" is null)");
  expect_bad_config(R"({"hidden_size": "40"})", R"("hidden_size" is "40")");
  expect_bad_config(R"({"hidden_size": 44})", "multiples of 8");
  expect_bad_config(R"({"num_hidden_layers": 4294967298})", "from 1 to 1024");
  expect_bad_config(R"({"num_attention_heads": 0})", R"("num_attention_heads" is 0)");
  expect_bad_config(R"({"num_key_value_heads": 4})", "must divide");
  expect_bad_config(R"({"head_dim": 512})", "size 512");
  expect_bad_config(R"({"head_dim": 10})", "multiple of 8");
  expect_bad_config(R"({"vocab_size": 100.5})", "whole number");
  expect_bad_config(R"({"rms_norm_eps": -1})", "rms_norm_eps");
  expect_bad_config(R"({"tie_word_embeddings": "false"})", "true or false");
  expect_bad_config(R"({"eos_token_id": [2, "</s>"]})", "eos_token_id[1]");
  expect_bad_config(R"({"rope_scaling": 2})", "must be an object");
  expect_bad_config(R"({"rope_scaling": {"type": "linear"}})", R"("rope_scaling.factor" is missing)");
}

TEST(ModelConfig, PresetsHaveTheSizesOfTheirNamesakes) {
  // The real models' numbers of parameters, less those of the experts that a row does not choose.
  const std::map<std::string, double> parameters{
      {"smollm2-135m", 134.5e6},  {"qwen2.5-0.5b", 494.0e6},    {"qwen3-0.6b", 596.0e6},     {"llama-3.2-1b", 1235.8e6},
      {"llama-3.1-8b", 8030.3e6}, {"qwen3-8b", 8190.7e6},       {"qwen3-30b-a3b", 3353.0e6}, {"qwen3.5-0.8b", 752.4e6},
      {"qwen3.5-9b", 8953.8e6},   {"qwen3.5-35b-a3b", 3455.0e6}};
  EXPECT_EQ(Model::presets().size(), parameters.size() + 2);  // gpt-oss and Gemma 4 have tests of their own.
  for (const auto& [name, count] : parameters) {
    const ModelInfo info = Model::inspect(name);
    EXPECT_TRUE(info.random_weights);
    const bool is_tied = count < 2e9;
    const double looked_up = is_tied ? 0 : 1.0 * info.vocabulary * info.hidden;
    // A DeltaNet's convolution is held as fp32, so it counts twice.
    const double convolutions = name.starts_with("qwen3.5") ? info.layers * 3 * (is_tied ? 6144 : 8192) : 0;
    EXPECT_NEAR((info.step_weight_bytes / 2.0 + looked_up - convolutions) / count, 1, 5e-4) << name;
  }
  EXPECT_EQ(Model::inspect("llama-3.2-1b").kv_bytes_per_token, 32768);
}

}  // namespace
}  // namespace everkernel::test
