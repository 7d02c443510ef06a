// Steps whose last hidden rows nobody reads, and the trials that size a workspace.
#include <everkernel/decoder.hpp>

#include <algorithm>
#include <array>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "runtime/graph/private.hpp"
#include "tests/runtime/model/steered_llama.hpp"
#include "tests/support/checkpoint.hpp"
#include "tests/support/executors.hpp"

namespace everkernel::test {
namespace {

EVERKERNEL_SUITE(PrunedStep);

/// A step without outputs, then one more row with logits. An even vocabulary keeps their rows aligned.
struct PromptRun {
  std::ptrdiff_t products;    ///< Of the first step.
  std::vector<float> hidden;  ///< After the first step.
  std::vector<float> logits;
};

PromptRun run_prompt(const Model& model, int rows, bool discards_hidden, bool wants_logits = false) {
  Runtime runtime = model.runtime();
  const ModelInfo& info = model.info();
  std::vector<std::int32_t> ids(rows + 1);
  std::iota(ids.begin(), ids.end(), 3);
  std::vector<AttentionRow> places;
  for (int row = 0; row <= rows; ++row) places.push_back({row, 0});
  std::vector<StateRow> links(rows + 1, {StateRow::kRowBefore});
  links.front().from = StateRow::kNone;
  links[rows - 1].to = links[rows].from = 0;

  const auto tokens = runtime.upload(ids), page_table = runtime.upload(std::array{0, 1, 2});
  const auto sequences = runtime.upload(places);
  const auto state_rows = runtime.upload(links);
  const auto hidden = runtime.allocate<float>((rows + 1) * info.hidden);
  const auto logits = runtime.allocate<float>((rows + 1) * info.vocabulary);
  const auto cache = runtime.allocate<std::byte>(model.cache_bytes(3));
  const auto workspace = runtime.allocate<std::byte>(model.workspace_bytes(rows));
  const auto states = runtime.allocate<std::byte>(info.state_bytes);
  Graph graph;
  const auto add_step = [&](int first, int count, bool with_logits) {
    const Span<float> stream = hidden.slice(first * info.hidden, count * info.hidden);
    model.embed(graph, tokens.slice(first, count), stream);
    model.forward(graph, {.rows = count,
                          .hidden = stream,
                          .sequences = sequences.slice(first, count),
                          .page_table = page_table,
                          .cache = cache,
                          .workspace = workspace,
                          .logits = logits.slice(first * info.vocabulary, with_logits ? count * info.vocabulary : 0),
                          .states = states,
                          .state_rows = state_rows.slice(first, count),
                          .discards_hidden = discards_hidden});
  };
  add_step(0, rows, wants_logits);
  const auto products = std::ranges::count_if(detail::Private::state(graph)->nodes, [](const auto& node) {
    return detail::Private::type(node.task)->definition.name.ends_with("Gemm");
  });
  add_step(rows, 1, true);
  runtime.submit(runtime.compile(graph)).wait();
  return {products, runtime.download(hidden.slice(0, rows * info.hidden)), runtime.download(logits)};
}

void expect_fewer_products(const Model& model, int fewer) {
  for (const int rows : {1, 40}) {
    SCOPED_TRACE(rows);
    const PromptRun whole = run_prompt(model, rows, false), pruned = run_prompt(model, rows, true);
    EXPECT_EQ(whole.products - pruned.products, fewer);
    EXPECT_NE(whole.logits.back(), 0);
    EXPECT_TRUE(pruned.logits == whole.logits);
  }
}

TEST_P(PrunedStep, EndsWithTheLastAttentionOrConvolutionAndLeavesTheSameState) {
  const Runtime runtime = make_runtime();
  for (const std::vector<int>& convolutions : {std::vector<int>{}, {0}, {1}}) {
    const TinyCheckpoint checkpoint({.vocabulary = 100, .convolutions = convolutions});
    expect_fewer_products(Model::load(runtime, checkpoint.folder()), 3);
  }
}

// The last steering has no state, and nobody reads its output. Only the feed-forward network comes after it.
TEST_P(PrunedStep, KeepsAUsersOperationAndAllThatItReads) {
  TinyCheckpoint checkpoint({.vocabulary = 100});
  checkpoint.edit_config(R"({"model_type": "steered_llama"})", {"architectures"});
  const int hidden = checkpoint.shape().hidden;
  for (const std::string layer : {"model.layers.0.", "model.layers.1."}) {
    checkpoint.tensors[layer + "direction"] = {{hidden}, std::vector(hidden, 0.5F), DataType::bf16};
  }
  checkpoint.write_tensors();
  expect_fewer_products(Model::load(make_runtime(), checkpoint.folder(), {.families = {steered_llama()}}), 2);
}

TEST(PrunedSteps, LoseNothingThatLeadsToAnOutputAndComeOnlyOnRequest) {
  const TinyCheckpoint checkpoint({.vocabulary = 100});
  const Model model = Model::load(Runtime({.device = Device::cpu, .sms = 2}), checkpoint.folder());
  for (const int rows : {3, 40}) {
    const PromptRun whole = run_prompt(model, rows, false, true);
    EXPECT_TRUE(run_prompt(model, rows, true, true).logits == whole.logits);
    EXPECT_TRUE(run_prompt(model, rows, false).hidden == whole.hidden);
  }
}

TEST(PrunedSteps, AreHowADecoderTakesAllButTheLastChunkOfAPrompt) {
  const TinyCheckpoint checkpoint;
  Runtime runtime({.device = Device::cpu, .sms = 2, .trace_tasks = 1000});
  Decoder decoder(Model::load(runtime, checkpoint.folder()), {.cache_tokens = 128, .chunk_tokens = 32});
  runtime.take_trace();
  decoder.generate(std::vector<std::int32_t>(96, 7), {.max_tokens = 1}).wait();
  std::uint64_t products = 0;
  for (const TaskTimes& times : runtime.take_trace().times()) {
    if (times.type.find("Gemm") != std::string::npos) products += times.tasks;
  }
  // Two layers have 8, and the head is one more.
  EXPECT_EQ(products, 5 + 5 + 9);
}

TEST(PrunedSteps, GiveADecoderTheTokensOfAPromptInOneStep) {
  for (const std::vector<int>& convolutions : {std::vector<int>{}, {1}}) {
    const TinyCheckpoint checkpoint({.convolutions = convolutions});
    const Model model = Model::load(Runtime({.device = Device::cpu, .sms = 2}), checkpoint.folder());
    std::vector<std::int32_t> prompt(70);
    std::iota(prompt.begin(), prompt.end(), 0);
    const auto answer = [&](int chunk_tokens) {
      Decoder decoder(model, {.cache_tokens = 128, .chunk_tokens = chunk_tokens});
      Request request = decoder.generate(prompt, {.max_tokens = 3, .keep_logits = true});
      std::vector<std::vector<float>> logits;
      while (const auto token = request.next()) logits.push_back(token->logits);
      EXPECT_EQ(logits.size(), 3U);
      return std::pair(request.tokens(), logits);
    };
    EXPECT_TRUE(answer(32) == answer(128));
  }
}

TEST(TrialSteps, AreBuiltOnceForEachNumberOfRowsAndCacheFormat) {
  std::vector<int> built;
  const auto describe = [&](const family::Setting& config, const family::HasTensor&) {
    family::Architecture model = family::describe_llama(config);
    model.blocks.emplace_back([&](family::Declarations&) {
      return [&](family::StepBuilder& step, family::Value hidden) {
        built.push_back(step.rows());
        return hidden;
      };
    });
    return model;
  };
  const TinyCheckpoint checkpoint;
  const Model model = Model::load(Runtime({.device = Device::cpu, .sms = 2}), checkpoint.folder(),
                                  {.families = {{"llama", {"LlamaForCausalLM"}, describe}}});
  const std::size_t bytes = model.workspace_bytes(40);
  built.clear();
  run_prompt(model, 40, false);
  EXPECT_EQ(model.workspace_bytes(40), bytes);
  EXPECT_THAT(built, ::testing::ElementsAre(40, 1));
  EXPECT_THAT([&] { return model.workspace_bytes(40, {.page_tokens = 24}); }, refuses<InvalidArgument>("page_tokens"));
}

}  // namespace
}  // namespace everkernel::test
