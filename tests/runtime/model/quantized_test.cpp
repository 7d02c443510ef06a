#include <array>
#include <cmath>
#include <span>

#include "kernels/gemm/layout.hpp"
#include "runtime/graph/private.hpp"
#include "runtime/model/state.hpp"
#include "tests/runtime/model/published.hpp"
#include "tests/runtime/model/reference.hpp"
#include "tests/runtime/model/sequence.hpp"
#include "tests/support/executors.hpp"

namespace everkernel::test {
namespace {

using enum Quantization;

// No side is a whole number of groups of 128, and the keys start inside a strip.
const CheckpointShape kShape{.hidden = 160, .layers = 1, .head_dim = 20, .ffn = 264, .type = DataType::fp16};
const std::string kLayer = "model.layers.0.";

// The embeddings, a layer's four, and the head.
const detail::PlacedMatrix& matrix_of(const Model& model, int index) {
  return detail::Private::state(model)->weights.matrices.at(index);
}

// In the checkpoint's order of columns.
Values unpack(const Model& model, const detail::PlacedMatrix& linear) {
  const PackedMatrix& matrix = linear.members[0];
  const std::vector<std::uint8_t> bytes = model.runtime().download(matrix.data.as<std::uint8_t>());
  const std::vector<std::int32_t> order = model.runtime().download(linear.order);
  const auto read = matrix.type == DataType::bf16 ? detail::weight_at<Bf16> : detail::weight_at<Fp16>;
  const detail::PackedLayout layout = detail::layout_of(matrix);
  Values values(static_cast<std::size_t>(matrix.rows) * matrix.columns);
  for (int i = 0; i < std::ssize(values); ++i) {
    const int row = i / matrix.columns, column = i % matrix.columns;
    values.at(i - column + (order.empty() ? column : order[column])) =
        matrix.storage == Storage::compressed
            ? static_cast<float>(detail::compressed_weight_at(layout, bytes.data(), row, column))
            : read(layout, bytes.data(), row, column);
  }
  return values;
}

struct Stack {
  const detail::PlacedMatrix& linear;
  std::vector<std::string> modules;
};

std::vector<Stack> stacks_of(const Model& model) {
  const int head = detail::Private::state(model)->config.head.index;
  return {
      {matrix_of(model, 1), {kLayer + "self_attn.q_proj", kLayer + "self_attn.k_proj", kLayer + "self_attn.v_proj"}},
      {matrix_of(model, 2), {kLayer + "self_attn.o_proj"}},
      {matrix_of(model, 3), {kLayer + "mlp.gate_proj", kLayer + "mlp.up_proj"}},
      {matrix_of(model, 4), {kLayer + "mlp.down_proj"}},
      {matrix_of(model, head), {"lm_head"}}};
}

// `kinds` are those of the stacks. Codes that are kept give every weight to the last bit.
void expect_weights(const Model& model, const TinyCheckpoint& checkpoint, const std::array<Quantization, 5>& kinds) {
  const Quantization* kind = kinds.data();
  for (const auto& [linear, modules] : stacks_of(model)) {
    EXPECT_EQ(linear.members[0].quantization, *kind) << modules.front();
    std::vector<Expected> expected;
    for (const std::string& module : modules) {
      for (const float value : checkpoint.tensors.at(module + ".weight").values) {
        expected.push_back({*kind == none ? rounded(value, linear.members[0].type) : value, 0});
      }
    }
    EXPECT_TRUE(matches(unpack(model, linear), expected)) << modules.front();
    ++kind;
  }
}

void expect_reference(const Model& model, const TinyCheckpoint& checkpoint) {
  const std::vector<std::int32_t> tokens{5, 99, 17, 0, 64, 31, 2, 77, 40, 12};
  Sequence sequence(model);
  sequence.feed(std::span(tokens).first(9));
  sequence.feed(std::span(tokens).last(1));
  EXPECT_TRUE(matches(sequence.logits, reference(checkpoint, tokens, model.info().type).logits));
}

Model load_on_cpu(const TinyCheckpoint& checkpoint, Quantization quantize = none) {
  return Model::load(Runtime({.device = Device::cpu, .sms = 2}), checkpoint.folder(), {.quantize = quantize});
}

EVERKERNEL_SUITE(PublishedFormat);

TEST_P(PublishedFormat, KeepsEveryCodeScaleAndZero) {
  const Runtime runtime = make_runtime();
  const std::array<Recipe, 12> recipes{{{Packing::awq, 128},
                                        {Packing::awq, 32},
                                        {Packing::gptq, -1},
                                        {Packing::gptq, 64, 1, 1},
                                        {Packing::gptq_borrowing, 256},
                                        {Packing::gptq_v2, 96, 1, 2},
                                        {Packing::compressed, 128, 1, 3},
                                        {Packing::compressed, -1},
                                        {Packing::compressed_symmetric, 32},
                                        {Packing::fp8, -1, -1},
                                        {Packing::fp8, -1, 1},
                                        {Packing::fp8, 128, 128}}};
  for (const Recipe& recipe : recipes) {
    SCOPED_TRACE(quantization_config(recipe));
    TinyCheckpoint checkpoint(kShape);
    quantize_layers(checkpoint, recipe);
    const Model model = Model::load(runtime, checkpoint.folder());
    const Quantization kind = recipe.packing == Packing::fp8 ? fp8 : int4;
    EXPECT_EQ(model.info().quantization, kind);
    EXPECT_EQ(matrix_of(model, 4).order.empty(), recipe.shuffle == 0);
    expect_weights(model, checkpoint, {kind, kind, kind, kind, none});
  }
}

TEST_P(PublishedFormat, KeepsNvfp4AsEitherMakerStoresItAndExpandsItBesideAnotherFormat) {
  const Runtime runtime = make_runtime();
  for (const Packing packing : {Packing::nvfp4, Packing::modelopt}) {
    TinyCheckpoint checkpoint({.hidden = 160, .layers = 1, .head_dim = 24, .ffn = 272, .type = DataType::fp16});
    quantize_layers(checkpoint, {packing});
    const Model model = Model::load(runtime, checkpoint.folder());
    expect_weights(model, checkpoint, {nvfp4, nvfp4, nvfp4, nvfp4, none});
    expect_reference(model, checkpoint);

    StoredTensor& dense = checkpoint.tensors.at(kLayer + "mlp.up_proj.weight");
    for (float& value : dense.values) value = static_cast<float>(rounded(value, dense.type));
    checkpoint.substitutes.erase(kLayer + "mlp.up_proj.weight");
    checkpoint.write_tensors();
    expect_weights(load_on_cpu(checkpoint), checkpoint, {nvfp4, nvfp4, none, nvfp4, none});
  }
}

TEST_P(PublishedFormat, MatchesTheReferenceWithActivationOrderAndAQuantisedHead) {
  TinyCheckpoint checkpoint(kShape);
  const Recipe recipe{Packing::gptq_v2, 64, 1, 7};
  checkpoint.edit_config(R"({"tie_word_embeddings": true})");
  quantize_module(checkpoint, "lm_head", recipe);
  quantize_layers(checkpoint, recipe);
  const Model model = Model::load(make_runtime(), checkpoint.folder());
  expect_weights(model, checkpoint, {int4, int4, int4, int4, int4});
  expect_reference(model, checkpoint);
}

TEST(ExpandedWeights, AreUsedWhereStackedModulesDifferInOrderOrFormat) {
  TinyCheckpoint checkpoint(kShape);
  quantize_layers(checkpoint, {Packing::gptq, 32, 1, 1});
  quantize_module(checkpoint, kLayer + "self_attn.k_proj", {Packing::gptq, 32, 1, 2});
  StoredTensor& dense = checkpoint.tensors.at(kLayer + "mlp.up_proj.weight");
  for (float& value : dense.values) value = static_cast<float>(rounded(value, dense.type));
  checkpoint.substitutes.erase(kLayer + "mlp.up_proj.weight");
  checkpoint.write_tensors();
  const Model model = load_on_cpu(checkpoint);
  expect_weights(model, checkpoint, {none, int4, none, int4, none});
  expect_reference(model, checkpoint);
}

TEST(ExpandedWeights, AreUsedForGroupsThatAreTooNarrowAndForEmbeddings) {
  for (const Recipe& recipe : {Recipe{Packing::compressed, 16}, Recipe{Packing::fp8, 64, 64}}) {
    TinyCheckpoint checkpoint(kShape);
    quantize_module(checkpoint, "model.embed_tokens", recipe);
    quantize_layers(checkpoint, recipe);
    const Model model = load_on_cpu(checkpoint);
    expect_weights(model, checkpoint, {none, none, none, none, none});
    expect_reference(model, checkpoint);
  }
}

TEST(PublishedType, IsThatOfTheInt4ScalesWhateverTheOtherTensorsHave) {
  TinyCheckpoint checkpoint(kShape);
  checkpoint.tensors.at("model.embed_tokens.weight").type = DataType::bf16;
  quantize_layers(checkpoint, {Packing::awq});
  EXPECT_EQ(Model::inspect(checkpoint.folder()).type, DataType::fp16);

  CheckpointShape shape = kShape;
  shape.type = DataType::bf16;
  TinyCheckpoint other(shape);
  quantize_layers(other, {Packing::compressed});
  expect_weights(load_on_cpu(other), other, {int4, int4, int4, int4, none});
}

TEST(QuantizeOnLoad, RoundsTheLayersAndLeavesTheHead) {
  for (const Quantization kind : {int4, fp8}) {
    TinyCheckpoint checkpoint(kShape);
    const Model model = load_on_cpu(checkpoint, kind);
    for (const auto& [linear, modules] : stacks_of(model)) {
      const Values values = unpack(model, linear);
      const double* packed = values.data();
      for (const std::string& module : modules) {
        double error = 0, size = 0;
        for (float& value : checkpoint.tensors.at(module + ".weight").values) {
          error += std::pow(*packed - value, 2);
          size += value * value;
          value = static_cast<float>(*packed++);
        }
        // Of weights that are spread evenly: 16 steps leave a fifteenth, and 4 bits of each less than half of that.
        EXPECT_LE(std::sqrt(error / size), module == "lm_head" ? 0 : kind == int4 ? 0.07 : 0.03) << module;
      }
    }
    expect_weights(model, checkpoint, {kind, kind, kind, kind, none});
    expect_reference(model, checkpoint);
  }
}

TEST(QuantizeOnLoad, NeverAddsBitsToPublishedWeights) {
  TinyCheckpoint checkpoint(kShape);
  quantize_layers(checkpoint, {Packing::awq});
  for (const Quantization kind : {int4, fp8}) {
    expect_weights(load_on_cpu(checkpoint, kind), checkpoint, {int4, int4, int4, int4, none});
  }
  quantize_layers(checkpoint, {Packing::fp8, -1});
  expect_weights(load_on_cpu(checkpoint, fp8), checkpoint, {fp8, fp8, fp8, fp8, none});
  EXPECT_EQ(load_on_cpu(checkpoint, int4).info().quantization, int4);
}

TEST(StepWeightBytes, AreThoseOfThePackedMatricesAndTheVectors) {
  const ModelInfo plain = Model::inspect("llama-3.1-8b");
  constexpr std::size_t kInLayers = std::size_t{32} * 4096 * (6144 + 4096 + 3 * 14336);
  constexpr std::size_t kRest = std::size_t{2} * 128256 * 4096 + 4 * 65 * 4096;
  EXPECT_EQ(plain.step_weight_bytes, 2 * kInLayers + kRest);
  EXPECT_EQ(Model::inspect("llama-3.1-8b", {.quantize = fp8}).step_weight_bytes, kInLayers / 128 * 132 + kRest);
  EXPECT_EQ(Model::inspect("llama-3.1-8b", {.quantize = int4}).step_weight_bytes, kInLayers / 128 * 67 + kRest);
}

EVERKERNEL_SUITE(Loading);

TEST_P(Loading, PeaksAtLessThanATenthAboveThePlainWeights) {
  TinyCheckpoint checkpoint({.hidden = 256, .layers = 1, .ffn = 512, .type = DataType::fp32, .tied = true});
  const auto expect_peak = [&](Quantization kind) {
    for (const Compression compress : {Compression::off, Compression::automatic}) {
      const Runtime runtime = make_runtime();
      const LoadOptions options{.quantize = kind, .compress = compress};
      const std::size_t weights = Model::load(runtime, checkpoint.folder(), options).info().weight_bytes;
      const std::size_t bound = Model::inspect(checkpoint.folder(), options).weight_bytes;
      EXPECT_GT(runtime.statistics().peak_memory_bytes, weights);
      EXPECT_LE(runtime.statistics().peak_memory_bytes, bound + bound / 10);
      EXPECT_EQ(bound,
                Model::inspect(checkpoint.folder(), {.quantize = kind, .compress = Compression::off}).weight_bytes);
      EXPECT_TRUE(compress == Compression::off ? weights == bound : weights <= bound);
    }
  };
  expect_peak(none);
  expect_peak(int4);
  quantize_layers(checkpoint, {Packing::gptq, 32, 1, 1});
  expect_peak(none);
}

}  // namespace
}  // namespace everkernel::test
