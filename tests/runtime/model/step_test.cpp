// Steps of many rows, the rows whose logits are wanted, and the forms of the cache.
#include <everkernel/model.hpp>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "runtime/graph/dependencies.hpp"
#include "runtime/graph/private.hpp"
#include "runtime/model/source.hpp"
#include "runtime/model/state.hpp"
#include "runtime/step/recording.hpp"
#include "tests/runtime/model/reference.hpp"
#include "tests/support/dependencies.hpp"
#include "tests/support/executors.hpp"

namespace everkernel::test {
namespace {

EVERKERNEL_SUITE(ModelStep);

constexpr int kWidest = 100;

std::vector<std::int32_t> text_of(int length) {
  std::vector<std::int32_t> tokens(length);
  for (int i = 0; i < length; ++i) tokens[i] = (11 + 37 * i) % 101;
  return tokens;
}

// One sequence, in a cache that starts out as NaN. `step` may be changed between runs.
struct Bench {
  Bench(const Model& loaded, const CacheFormat& format, CacheLayers layers = CacheLayers::all)
      : model(loaded),
        runtime(model.runtime()),
        tokens(runtime.allocate<std::int32_t>(kWidest)),
        page_table(runtime.upload(std::array{7, 2, 9, 0, 4, 11, 1, 6, 3, 10, 5, 8})),
        rows(runtime.allocate<AttentionRow>(kWidest)),
        workspace(runtime.allocate<std::byte>(model.workspace_bytes(kWidest, format))),
        hidden(runtime, kWidest * model.info().hidden),
        cache(runtime, model.cache_bytes(page_table.size(), format, layers) / 2, DataType::bf16),
        step{.hidden = hidden.floats(),
             .sequences = rows,
             .page_table = page_table,
             .cache = cache.bytes(),
             .workspace = workspace,
             .cache_format = format} {}

  /// Runs steps of these widths, and returns the logits of them all.
  Values run(const std::vector<int>& widths) {
    const int logit_rows = step.logit_rows.empty() ? kWidest : static_cast<int>(step.logit_rows.size());
    Guarded logits(runtime, logit_rows * model.info().vocabulary);
    step.logits = logits.floats();
    std::vector<Graph> graphs(widths.size());
    for (std::size_t i = 0; i < widths.size(); ++i) {
      step.rows = widths[i];
      model.embed(graphs[i], tokens.slice(0, step.rows), step.hidden);
      model.forward(graphs[i], step);
    }
    const std::vector<Program> programs = runtime.compile(graphs);
    const std::vector<std::int32_t> text = text_of(std::accumulate(widths.begin(), widths.end(), 0));
    Values all;
    for (int i = 0, position = 0; i < std::ssize(widths); ++i) {
      runtime.upload(tokens, std::span(text).subspan(position, widths[i]));
      std::vector<AttentionRow> places(widths[i]);
      for (AttentionRow& place : places) place.position = position++;
      runtime.upload(rows, places);
      runtime.submit(programs[i]).wait();
      Values values = logits.read();
      if (step.logit_rows.empty()) values.resize(widths[i] * model.info().vocabulary);
      all.insert(all.end(), values.begin(), values.end());
    }
    for (Guarded* buffer : {&hidden, &cache}) buffer->read();
    return all;
  }

  Model model;
  Runtime runtime;
  Buffer<std::int32_t> tokens, page_table;
  Buffer<AttentionRow> rows;
  Buffer<std::byte> workspace;
  Guarded hidden, cache;
  ForwardStep step;
};

TEST_P(ModelStep, WideAndNarrowStepsTakeTurnsInOneWorkspaceWithAnyPageSize) {
  const TinyCheckpoint checkpoint;
  const Model model = Model::load(make_runtime(), checkpoint.folder());
  const Reference expected = reference(checkpoint, text_of(177), DataType::bf16);
  EXPECT_TRUE(matches(Bench(model, {}).run({33, 1, kWidest, 1, 41, 1}), expected.logits));
  EXPECT_TRUE(matches(Bench(model, {.page_tokens = 64}).run({kWidest, 77}), expected.logits));
}

// Its sides are multiples of 64, so no task is needed to tile or normalise an input after the first.
TEST_P(ModelStep, TiledValuesMatchTheReferenceOnBothSidesOfEachWidth) {
  const TinyCheckpoint checkpoint({.hidden = 128, .heads = 2, .kv_heads = 1, .head_dim = 64, .ffn = 192});
  const Reference expected = reference(checkpoint, text_of(180), DataType::bf16);
  for (const int sms : {7, 0}) {
    Bench bench(Model::load(make_runtime(sms), checkpoint.folder()), {});
    EXPECT_TRUE(matches(bench.run({9, 16, 17, 32, 33, 8, 65}), expected.logits));
  }
}

// The hidden size pads a quantised unit but not one of 16 bits, so only the head takes its input normalised.
TEST_P(ModelStep, TheWorkspaceHasRoomForAHeadThatIsLinkedUnlikeTheLayers) {
  const TinyCheckpoint checkpoint({.hidden = 192, .layers = 1, .heads = 3, .kv_heads = 1, .head_dim = 64, .ffn = 128});
  const Model model = Model::load(make_runtime(), checkpoint.folder(), {.quantize = Quantization::fp8});
  for (const int rows : {16, 32, 64}) {
    Bench bench(model, {});
    bench.step.workspace = bench.workspace.slice(0, model.workspace_bytes(rows));
    const Values logits = bench.run({rows});
    EXPECT_EQ(std::ranges::count_if(logits, [](double logit) { return std::isfinite(logit); }),
              rows * model.info().vocabulary);
  }
}

TEST_P(ModelStep, AFewRowsHandOffTheirValuesOnAnyNumberOfSms) {
  const TinyCheckpoint checkpoint;
  const Reference expected = reference(checkpoint, text_of(24), DataType::bf16);
  for (const int sms : {1, 7, 0}) {
    Bench bench(Model::load(make_runtime(sms), checkpoint.folder()), {});
    EXPECT_TRUE(matches(bench.run({2, 8, 1, 5, 8}), expected.logits));
  }
}

// Each odd page of the sequence lies 4 GiB behind an even one, which an offset of 32 bits would overwrite.
TEST_P(ModelStep, TellsPagesApartThatLieFourGibibytesFromEachOther) {
  const TinyCheckpoint checkpoint({.layers = 1, .head_dim = 16});
  Bench bench(Model::load(make_runtime(), checkpoint.folder()), {});
  constexpr std::size_t kDistance = std::size_t{1} << 32;
  ASSERT_EQ(kDistance % bench.model.cache_bytes(1), 0);
  const auto far = static_cast<std::int32_t>(kDistance / bench.model.cache_bytes(1));
  const auto cache = bench.runtime.allocate<std::byte>(bench.model.cache_bytes(far + 3));
  bench.step.cache = cache;
  bench.runtime.upload(bench.page_table, std::array{0, far, 1, far + 1, 2, far + 2});
  EXPECT_TRUE(matches(bench.run({40, 8, 1, 32, 1}), reference(checkpoint, text_of(82), DataType::bf16).logits));
}

// The context is long enough to be split, so each layer's partials replace those of the one before.
TEST_P(ModelStep, LayersThatHandOffTakeTurnsInOneAttentionScratch) {
  const TinyCheckpoint checkpoint({.layers = 5, .context = 768});
  const Reference expected = reference(checkpoint, text_of(6 * kWidest + 20), DataType::bf16);
  std::vector<int> widths(6, kWidest);
  widths.insert(widths.end(), {1, 1, 8, 1, 5, 1, 2, 1});
  Bench bench(Model::load(make_runtime(), checkpoint.folder()), {.page_tokens = 64});
  EXPECT_TRUE(matches(bench.run(widths), expected.logits));
}

TEST_P(ModelStep, GivesLogitsAndHiddenStatesOnlyForTheRowsThatAreWanted) {
  const TinyCheckpoint checkpoint;
  Bench bench(Model::load(make_runtime(), checkpoint.folder()), {});
  const std::array picks{kWidest - 1, 0, 57, 57, 3, -1, -1, -1};
  constexpr int kLive = 4;
  const auto wanted = bench.runtime.upload(picks), live = bench.runtime.upload(std::array{kLive});
  Guarded final_hidden(bench.runtime, picks.size() * checkpoint.shape().hidden);
  bench.step.logit_rows = wanted;
  bench.step.live_logit_rows = live;
  bench.step.final_hidden = final_hidden.floats();

  const auto picked = [&](const std::vector<Expected>& all) {
    const std::size_t width = all.size() / kWidest;
    std::vector<Expected> some(picks.size() * width);
    for (int i = 0; i < kLive; ++i) std::copy_n(&all[picks[i] * width], width, &some[i * width]);
    return some;
  };
  const Reference expected = reference(checkpoint, text_of(kWidest), DataType::bf16);
  EXPECT_TRUE(matches(bench.run({kWidest}), picked(expected.logits)));
  EXPECT_TRUE(matches(final_hidden.read(), picked(expected.final_hidden)));
}

TEST_P(ModelStep, AWideStepMayPickAsManyRowsAsItHas) {
  const TinyCheckpoint checkpoint;
  Bench bench(Model::load(make_runtime(), checkpoint.folder()), {});
  std::vector<std::int32_t> picks(kWidest);
  std::iota(picks.begin(), picks.end(), 0);
  const auto wanted = bench.runtime.upload(picks);
  bench.step.logit_rows = wanted;
  EXPECT_TRUE(matches(bench.run({kWidest}), reference(checkpoint, text_of(kWidest), DataType::bf16).logits));
}

TEST_P(ModelStep, SlidingLayersInACacheOfTheirOwnMayReuseItsPages) {
  const TinyCheckpoint checkpoint({.layers = 3});
  checkpoint.edit_config(R"({"model_type": "mistral", "sliding_window": 20,
                             "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]})",
                         {"architectures"});
  const Model model = Model::load(make_runtime(), checkpoint.folder());
  EXPECT_EQ(model.cache_bytes(3, {}, CacheLayers::global), model.cache_bytes(1));
  EXPECT_EQ(model.cache_bytes(3, {}, CacheLayers::windowed), model.cache_bytes(2));

  Bench split(model, {}, CacheLayers::global);
  Guarded window_cache(split.runtime, model.cache_bytes(5, {}, CacheLayers::windowed) / 2, DataType::bf16);
  const auto ring = split.runtime.upload(std::array{0, 1, 2, 3, 4, 0, 1, 2, 3, 4, 0, 1});
  split.step.window_cache = window_cache.bytes();
  split.step.window_page_table = ring;
  const std::vector widths{40, 1, 40, 40, 1, 40};
  std::vector<Expected> expected;
  for (const double value : Bench(model, {}).run(widths)) expected.push_back({value, 0});
  EXPECT_TRUE(matches(split.run(widths), expected));
  window_cache.read();
}

std::size_t tasks_for_one_row(const std::string& type, int layers) {
  TinyCheckpoint checkpoint({.layers = layers});
  checkpoint.edit_config(R"({"model_type": ")" + type + "\"}", {"architectures"});
  for (int i = 0; i < layers && type == "qwen3"; ++i) {
    const std::string attention = "model.layers." + std::to_string(i) + ".self_attn.";
    const StoredTensor gains{{12}, std::vector(12, 1.0F), DataType::bf16};
    checkpoint.tensors[attention + "q_norm.weight"] = checkpoint.tensors[attention + "k_norm.weight"] = gains;
  }
  checkpoint.write_tensors();
  const Bench bench(Model::load(Runtime({.device = Device::cpu, .sms = 1}), checkpoint.folder()), {});
  Graph graph;
  bench.model.forward(graph, bench.step);
  return detail::Private::state(graph)->nodes.size();
}

TEST(ModelSteps, ALayerOfLlamaOrQwenIsFiveTasksForOneRow) {
  for (const char* type : {"llama", "qwen3"}) EXPECT_EQ(tasks_for_one_row(type, 2) - tasks_for_one_row(type, 1), 5);
}

TEST(ModelSteps, OfOneRowNeedNoCounterForEachLayerAndStillFollowEachOther) {
  constexpr int kLayers = 5;
  const TinyCheckpoint checkpoint({.layers = kLayers});
  const Bench bench(Model::load(Runtime({.device = Device::cpu, .sms = 1}), checkpoint.folder()), {});
  Graph graph;
  bench.model.forward(graph, bench.step);
  // The second step has buffers of its own, but for the workspace.
  const Bench other(bench.model, {});
  ForwardStep wider = other.step;
  wider.rows = kMaxRows, wider.workspace = bench.workspace;
  bench.model.forward(graph, wider);

  const detail::Dependencies order(detail::Private::state(graph)->nodes, true);
  std::vector<std::uint32_t> attentions;
  for (std::uint32_t task = 0; task < order.size(); ++task) {
    if (detail::Private::type(order.task(task))->definition.name.ends_with("Attention")) attentions.push_back(task);
  }
  ASSERT_EQ(attentions.size(), 2 * kLayers);
  for (int layer = 0; layer < kLayers - 1; ++layer) {
    EXPECT_THAT(order.to_run(attentions[layer]), ::testing::ElementsAre(0)) << "Only the task that clears.";
  }
  EXPECT_TRUE(precedes(order, attentions[0], attentions[kLayers - 1]));
  EXPECT_TRUE(precedes(order, attentions[kLayers - 1], attentions[kLayers]));
}

TEST(ModelSteps, OfALargeModelPassTheirActivationsTiledFrom32RowsOn) {
  const detail::Config config = detail::open_source("llama-3.1-8b", {}).config;
  const Span<void> unread(reinterpret_cast<void*>(0x1000), config.info.weight_bytes);
  const detail::ModelState model{Runtime({.device = Device::cpu, .sms = 1}),
                                 config,
                                 {},
                                 detail::place_weights(config.inventory, config.info.type, unread)};
  for (const int rows : {32, 512}) {
    const detail::Dataflow flow = detail::record_trial(model, rows, {});
    EXPECT_GE(std::ranges::count(flow.values, detail::Link::tiled, &detail::FlowValue::link), 2 * config.info.layers);
  }
}

TEST(ModelSteps, OfAnyModelsKeepTheirCountersInOnePlaceOfAWorkspace) {
  const Runtime runtime({.device = Device::cpu, .sms = 1});
  const TinyCheckpoint checkpoint;
  const Bench bench(Model::load(runtime, checkpoint.folder()), {});
  const detail::ModelState& model = *detail::Private::state(bench.model);
  const detail::Scratches first =
      detail::divide_workspace(detail::trial_sizes(model, {}), detail::record_trial(model, 1, {}), 1, bench.workspace)
          .scratches;
  for (int size = 2; size <= 256; size += 2) {
    const auto flow = [&](int rows) {
      const std::size_t bytes = attention_scratch_bytes({.heads = 6, .kv_heads = 2, .head_dim = size}, rows);
      return detail::Dataflow{{{.scratch = {detail::kAttentionScratch, bytes}}},
                              {{rows, 8, DataType::fp32, Span<void>()}}};
    };
    const auto trial = [&](int rows) { return detail::measure_step(flow(rows)); };
    const detail::Scratches other =
        detail::divide_workspace(trial, flow(kMaxRows), kMaxRows, bench.workspace).scratches;
    ASSERT_EQ(other.at(detail::kGemmScratch).data(), first.at(detail::kGemmScratch).data());
  }
}

TEST(ModelSteps, RefuseByNameWhatDoesNotFitTheirRowsOrCaches) {
  const TinyCheckpoint checkpoint;
  checkpoint.edit_config(R"({"model_type": "mistral", "sliding_window": 20})", {"architectures"});
  const Bench bench(Model::load(Runtime({.device = Device::cpu, .sms = 1}), checkpoint.folder()), {});
  const auto expect_refused = [&](void (*spoil)(ForwardStep&), const std::string& text) {
    ForwardStep step = bench.step;
    spoil(step);
    Graph graph;
    EXPECT_THAT([&] { bench.model.forward(graph, step); }, refuses<InvalidArgument>(text));
    EXPECT_TRUE(detail::Private::state(graph)->nodes.empty());
  };
  expect_refused([](auto& step) { step.logit_rows = {step.page_table.data(), 33}; }, "logit_rows is 33");
  expect_refused([](auto& step) { step.live_logit_rows = step.page_table; }, "needs ForwardStep::logit_rows");
  expect_refused([](auto& step) { step.window_cache = step.workspace; }, "window_page_table has");
  expect_refused([](auto& step) { step.window_cache = step.cache, step.window_page_table = step.page_table; },
                 "overlap");
  expect_refused([](auto& step) { step.cache_format.page_tokens = 24; }, "page_tokens");
}

}  // namespace
}  // namespace everkernel::test
