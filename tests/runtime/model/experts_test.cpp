// Models with experts. tests/python has their comparison with transformers.
#include <everkernel/decoder.hpp>
#include <everkernel/experts_block.hpp>

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "runtime/decode/step_cost.hpp"
#include "runtime/graph/private.hpp"
#include "runtime/measure/timed_decode.hpp"
#include "runtime/model/source.hpp"
#include "runtime/model/state.hpp"
#include "tests/runtime/model/published.hpp"
#include "tests/runtime/model/sequence.hpp"
#include "tests/support/executors.hpp"
#include "tests/support/expert_checkpoint.hpp"

namespace everkernel::test {
namespace {

EVERKERNEL_SUITE(ExpertsModel);

/// Of a step of one row and one of several.
Values some_logits(const Model& model) {
  Sequence sequence(model);
  sequence.feed(std::array{5, 99, 0, 17, 42});
  sequence.feed(std::array{63});
  return sequence.logits;
}

// Every row takes all experts, so that no rounding changes a choice.
TEST_P(ExpertsModel, KeepsTheCodesOfPublishedQuantisations) {
  const Runtime runtime = make_runtime();
  for (const Recipe& recipe : {Recipe{Packing::awq}, Recipe{Packing::fp8, 128, 128}, Recipe{Packing::modelopt}}) {
    TinyCheckpoint checkpoint({.hidden = 64, .layers = 1, .head_dim = 16, .ffn = 64, .type = DataType::fp16});
    add_experts(checkpoint, 3, 3, 96);
    quantize_layers(checkpoint, recipe);
    const Model model = Model::load(runtime, checkpoint.folder());
    const detail::ModelState& state = *detail::Private::state(model);
    for (const detail::DeclaredMatrix& matrix : state.config.inventory.matrices) {
      EXPECT_TRUE(matrix.members == 1 || matrix.format.quantization == model.info().quantization);
    }
    EXPECT_NE(model.info().quantization, Quantization::none);

    checkpoint.substitutes.clear();
    checkpoint.write_tensors();
    checkpoint.edit_config("{}", {"quantization_config"});
    std::vector<Expected> expected;
    // The logits are about 1, and the plain weights have been rounded to fp16.
    for (const double logit : some_logits(Model::load(runtime, checkpoint.folder()))) expected.push_back({logit, 0.01});
    EXPECT_TRUE(matches(some_logits(model), expected));
  }
}

TEST_P(ExpertsModel, DecodesAndCountsTheExpertsThatItsStepsRead) {
  TinyCheckpoint checkpoint;
  add_experts(checkpoint, 16, 2);
  const Model model = Model::load(make_runtime(), checkpoint.folder(), {.compress = Compression::off});
  const std::size_t for_one_row = model.info().step_weight_bytes;
  EXPECT_EQ(model.expert_reads(4).steps, 0);
  Decoder decoder(model, {.max_running = 4});
  const detail::DecodeJob job{
      .prompt = {5, 99, 0, 17, 42, 63, 7, 8, 9}, .options = {.max_tokens = 5}, .batch = 4, .own_prompts = true};
  const detail::DecodeResult result = timed_decode(decoder, job);

  const ExpertReads reads = model.expert_reads(4);
  EXPECT_GE(reads.steps, 4);
  EXPECT_GT(reads.experts, 4);
  EXPECT_LE(reads.experts, 8);
  const double one_of_each_layer = 2.0 * static_cast<double>(packed_bytes(PackedMatrix{.rows = 64, .columns = 40}) +
                                                             packed_bytes(PackedMatrix{.rows = 40, .columns = 32}));
  EXPECT_NEAR(reads.step_weight_bytes - for_one_row, (reads.experts - 2) * one_of_each_layer, 4);
  EXPECT_EQ(step_bytes(decoder, job, result, 0), reads.step_weight_bytes);

  // Only the GPU's products round differently at each width.
  const detail::DecodeResult alone =
      detail::timed_decode(decoder, {.prompt = job.prompt_of(3), .options = job.options});
  EXPECT_TRUE(on_gpu() || alone.tokens.front() == result.tokens[3]);
  EXPECT_GE(model.expert_reads(1).steps, 4);
  EXPECT_EQ(model.expert_reads(1).experts, 2);
  EXPECT_EQ(model.expert_reads(1).step_weight_bytes, for_one_row);
}

TEST(ExpertsPreset, HasTheSizesOfItsNamesake) {
  const ModelInfo info = Model::inspect("qwen3-30b-a3b");
  EXPECT_EQ(info.parameters, 30'532'122'624);
  EXPECT_EQ(info.experts, 128);
  EXPECT_EQ(info.expert_choices, 8);
  EXPECT_EQ(info.expert_parameters, std::size_t{48} * 128 * 3 * 2048 * 768);
}

TEST(ExpertsPreset, OfGptOssHasItsExpertsInMxfp4) {
  const ModelInfo info = Model::inspect("gpt-oss-20b");
  EXPECT_EQ(info.parameters, 20'914'757'184);
  EXPECT_EQ(info.quantization, Quantization::mxfp4);
  // An expert's row of 2880 is padded to 92 groups of 17 bytes, and has a bias. A token reads 4 experts.
  constexpr std::size_t kChosenBytes = std::size_t{4} * 3 * 2880 * (92 * 17 + 4);
  constexpr std::size_t kOtherMatrixBytes = std::size_t{2} * 2880 * (5120 + 4096 + 32);
  constexpr std::size_t kOtherVectorBytes = std::size_t{4} * (3 * 2880 + 5120 + 64 + 32);
  constexpr std::size_t kHeadBytes = std::size_t{2880} * (2 * 201088 + 4);
  EXPECT_EQ(info.step_weight_bytes, 24 * (kChosenBytes + kOtherMatrixBytes + kOtherVectorBytes) + kHeadBytes);
  EXPECT_EQ(std::ranges::count(info.windows, 128), 12);
}

TEST(ExpertsPreset, OfGemma4HasLargerHeadsInItsFullLayers) {
  const ModelInfo info = Model::inspect("gemma-4-26b-a4b");
  EXPECT_EQ(info.parameters, 25'233'141'790);
  EXPECT_EQ(info.expert_parameters, std::size_t{30} * 128 * 3 * 2816 * 704);
  EXPECT_EQ(info.kv_bytes_per_token, 4 * (25 * 8 * 256 + 5 * 2 * 512));
  EXPECT_NEAR(info.step_weight_bytes, 7.64e9, 0.01e9);
}

/// The experts that 8 rows read in a narrow model with a preset's weights, over those that they would by chance. The
/// prompts are the benchmark's: one set of tokens in different orders, so attention gives all requests much the same.
double spread_of(const std::string& members) {
  const std::string sizes = R"({"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16,
      "vocab_size": 4096, "num_experts": 32, "moe_intermediate_size": 8, "intermediate_size": 8, )";
  const detail::Config config = detail::describe_model(detail::Field::parse("narrow", sizes + members + '}'));
  const Runtime runtime({.device = Device::cpu, .sms = 1});
  const LoadOptions options{.compress = Compression::off};
  Model model = Model::load(runtime, TinyCheckpoint().folder());
  detail::Private::state(model) = load_model(
      runtime, detail::with_formats({config, nullptr, nullptr, detail::blank_matrices(config.inventory)}, options),
      options);
  Decoder decoder(model, {.max_running = 8, .cache_tokens = 512});
  detail::DecodeJob job{.prompt = std::vector<std::int32_t>(12), .options = {.max_tokens = 6}, .batch = 8};
  job.own_prompts = true;
  std::iota(job.prompt.begin(), job.prompt.end(), 100);
  timed_decode(decoder, job);
  return model.expert_reads(8).experts / (32 * (1 - std::pow(1 - model.info().expert_choices / 32.0, 8)));
}

// Each is as deep as its preset, and chooses the same share of its experts.
TEST(ExpertsPreset, SpreadsTokensOverItsExperts) {
  EXPECT_GT(spread_of(R"("model_type": "qwen3_moe", "num_hidden_layers": 48, "num_experts_per_tok": 2,
                         "norm_topk_prob": true)"),
            0.9);
  EXPECT_GT(spread_of(R"("model_type": "gpt_oss", "num_hidden_layers": 24, "rope_scaling": {"type": "default"})"), 0.9);
  EXPECT_GT(spread_of(R"("model_type": "gemma4_text", "num_hidden_layers": 30, "enable_moe_block": true,
                         "top_k_experts": 2, "global_head_dim": 32, "hidden_size_per_layer_input": 0)"),
            0.9);
}

TEST(ExpertsStepCost, CountsTheExpertsThatSoManyRowsChoose) {
  const auto seconds = [](const ModelInfo& model, int rows) {
    const detail::StepCost cost(model, {.kind = Device::gpu, .sms = 132, .architecture = 90});
    return cost.seconds(cost.with({}, 0, rows));
  };
  const ModelInfo sparse = Model::inspect("qwen3-30b-a3b");
  ModelInfo dense = sparse;
  dense.expert_choices = dense.experts;
  dense.step_weight_bytes = dense.weight_bytes;
  EXPECT_LT(seconds(sparse, 1), 0.2 * seconds(dense, 1));
  EXPECT_NEAR(seconds(sparse, 64) / seconds(dense, 64), 1, 0.1);
  EXPECT_LT(seconds(sparse, 2048), 0.25 * seconds(dense, 2048));
}

TEST(ExpertsCheckpoint, LeavesItsRoutersAloneWhenItIsQuantised) {
  TinyCheckpoint checkpoint({.layers = 1});
  add_experts(checkpoint, 4, 2);
  const detail::ModelSource source = detail::open_source(checkpoint.folder(), {.quantize = Quantization::int4});
  std::vector<std::string> plain;
  for (const detail::DeclaredMatrix& matrix : source.config.inventory.matrices) {
    if (matrix.format.quantization == Quantization::none) plain.push_back(matrix.parts.front().name);
  }
  EXPECT_THAT(plain, ::testing::ElementsAre("model.embed_tokens", "model.layers.0.mlp.gate",
                                            "model.layers.0.mlp.shared_expert_gate", "lm_head"));
}

TEST(ExpertsCheckpoint, IsRefusedByNameForWhatIsNotImplemented) {
  TinyCheckpoint checkpoint({.layers = 1});
  add_experts(checkpoint, 4, 2);
  const std::string config = checkpoint.read("config.json");
  const auto expect_refused = [&](const std::string& members, const std::string& text) {
    checkpoint.edit_config(members);
    EXPECT_THAT([&] { Model::inspect(checkpoint.folder()); }, refuses<CheckpointError>(text)) << members;
    checkpoint.write("config.json", config);
  };
  expect_refused(R"({"num_experts": 513})", R"("num_experts" is 513)");
  expect_refused(R"({"num_experts_per_tok": 5})", "there are only 4 experts");
  expect_refused(R"({"num_experts": 64, "num_experts_per_tok": 33})", R"("num_experts_per_tok" is 33)");
  expect_refused(R"({"moe_intermediate_size": 36})", R"("moe_intermediate_size" is 36)");
  expect_refused(R"({"num_experts": 3})", "mlp.gate.weight");
  expect_refused(R"({"quantization_config": {"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized",
                                             "config_groups": {"all": {}}}})",
                 "mxfp4-pack-quantized");

  const std::string stacked = "model.layers.0.mlp.experts.gate_up_proj";
  checkpoint.substitutes[stacked][stacked] = {"F8_E4M3", {4, 64, 40}, std::string(std::size_t{4} * 64 * 40, '\0')};
  checkpoint.write_tensors();
  expect_refused(R"({"quantization_config": {"quant_method": "fp8"}})", "need a tensor each");
}

}  // namespace
}  // namespace everkernel::test
