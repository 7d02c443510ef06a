// Families from outside the library: only its public headers are used here.
#include <utility>

#include "tests/runtime/model/reference.hpp"
#include "tests/runtime/model/sequence.hpp"
#include "tests/runtime/model/steered_llama.hpp"
#include "tests/support/executors.hpp"

namespace everkernel::test {
namespace {

EVERKERNEL_SUITE(OwnFamily);

const std::vector<std::int32_t> kText{5, 99, 0, 17, 42, 42, 63, 8, 100};

void expect_logits(const Model& model, const Reference& expected) {
  Sequence sequence(model);
  sequence.feed(std::span(kText).first(kText.size() - 1));
  sequence.feed(std::span(kText).last(1));
  EXPECT_TRUE(matches(sequence.logits, expected.logits));
}

LoadOptions changed_llama(const std::function<void(family::Architecture&)>& change) {
  const auto describe = [change](const family::Setting& config, const family::HasTensor&) {
    family::Architecture model = family::describe_llama(config);
    change(model);
    return model;
  };
  return {.families = {{"llama", {"LlamaForCausalLM"}, describe}}};
}

TEST_P(OwnFamily, RunsItsOwnTaskOnItsOwnTensorsInEachLayer) {
  TinyCheckpoint checkpoint;
  checkpoint.edit_config(R"({"model_type": "steered_llama", "steering_strength": 2})", {"architectures"});
  // The reference takes the same vector, twice over, as a bias of attention's output.
  TinyCheckpoint biased;
  std::mt19937 engine(1);
  for (const std::string layer : {"model.layers.0.", "model.layers.1."}) {
    const Values values = random_values(engine, checkpoint.shape().hidden, 0.5, DataType::bf16);
    StoredTensor direction{{checkpoint.shape().hidden}, {values.begin(), values.end()}, DataType::bf16};
    checkpoint.tensors[layer + "direction"] = direction;
    for (float& value : direction.values) value *= 2;
    biased.tensors[layer + "self_attn.o_proj.bias"] = direction;
  }
  checkpoint.write_tensors();

  expect_logits(Model::load(make_runtime(), checkpoint.folder(), {.families = {steered_llama()}}),
                reference(biased, kText, DataType::bf16));
  EXPECT_THAT([&] { Model::inspect(checkpoint.folder()); }, refuses<CheckpointError>("steered_llama"));
}

TEST(OwnFamilies, WinOverABuiltInOneAndMayHoldSeveralProjectionsInOneTensor) {
  TinyCheckpoint checkpoint({.layers = 1});
  const Reference expected = reference(checkpoint, kText, DataType::bf16);
  const auto fuse = [&](family::Projection& projection, const std::string& module) {
    StoredTensor whole{{0, checkpoint.shape().hidden}, {}, DataType::bf16};
    for (const std::string& name : std::exchange(projection.modules, {module})) {
      const StoredTensor part = checkpoint.tensors.extract(name + ".weight").mapped();
      whole.shape[0] += part.shape[0];
      whole.values.insert(whole.values.end(), part.values.begin(), part.values.end());
    }
    checkpoint.tensors[module + ".weight"] = whole;
  };
  family::Layer fused;
  Model::inspect(checkpoint.folder(), changed_llama([&](family::Architecture& model) { fused = model.layers[0]; }));
  fuse(fused.attention.qkv, "model.qkv");
  fuse(fused.feed_forward.up, "model.gate_up");
  checkpoint.write_tensors();
  expect_logits(Model::load(Runtime({.device = Device::cpu, .sms = 2}), checkpoint.folder(),
                            changed_llama([&](family::Architecture& model) { model.layers[0] = fused; })),
                expected);
}

TEST(OwnFamilies, GetScratchOfTheSizeThatTheyAskFor) {
  const TinyCheckpoint checkpoint;
  std::vector<Span<void>> scratches;
  const auto ask = [&](family::Architecture& model) {
    model.layers[1].after_feed_forward = {.scratch_bytes_per_row = 100, .make = [&](const family::Step& step) {
                                            scratches.push_back(step.scratch);
                                            return std::vector<Task>();
                                          }};
  };
  const Model model = Model::load(Runtime({.device = Device::cpu, .sms = 1}), checkpoint.folder(), changed_llama(ask));
  const Sequence sequence(model);
  Graph graph;
  model.forward(graph, sequence.step(kMaxRows));
  ASSERT_EQ(scratches.size(), 1);
  EXPECT_EQ(scratches[0].bytes(), 100 * kMaxRows);
}

TEST(OwnFamilies, AreToldWhatIsWrongWithTheirArchitecture) {
  const TinyCheckpoint checkpoint({.layers = 1});
  const auto expect_refused = [&](void (*spoil)(family::Architecture&), const std::string& text) {
    EXPECT_THAT([&] { Model::inspect(checkpoint.folder(), changed_llama(spoil)); }, refuses<InvalidArgument>(text));
  };
  expect_refused([](auto& model) { model.shape.heads = 0; }, "The family llama describes");
  expect_refused([](auto& model) { model.shape.kv_heads = 4; }, "kv_heads must divide");
  expect_refused([](auto& model) { model.layers.clear(); }, "Architecture::layers");
  expect_refused([](auto& model) { model.layers[0].attention.qkv.modules.pop_back(); }, "qkv has 2 modules");
  expect_refused([](auto& model) { model.layers[0].feed_forward.gated = false; }, "up has 2 modules");
  expect_refused([](auto& model) { model.layers[0].attention.key_norm = {"k"}; }, "given together");
  expect_refused([](auto& model) { model.layers[0].attention.rope.frequencies.pop_back(); }, "Rope::frequencies");
  expect_refused([](auto& model) { model.layers[0].attention.window = -1; }, "window");
  expect_refused([](auto& model) { model.layers[0].after_attention.vectors = {{"v", -1}}; }, "OwnTasks::vectors");
}

}  // namespace
}  // namespace everkernel::test
