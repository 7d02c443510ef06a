// A Decoder whose model has a drafter. The drafters' own numbers are checked against their makers' in Python.
#include <algorithm>
#include <string>
#include <vector>

#include "tests/runtime/decode/allocations.hpp"
#include "tests/runtime/decode/fixture.hpp"
#include "tests/support/draft_checkpoint.hpp"

namespace everkernel::test {
namespace {

using Answers = std::vector<std::vector<Token>>;

class Drafters : public OnBothExecutors {};
EVERKERNEL_INSTANTIATE_DECODER_SUITE(Drafters);

// With so much noise, which the drafter shares, random weights are often right.
constexpr float kHot = 4;

std::vector<RequestOptions> every_kind_of_request() {
  std::vector<RequestOptions> all{{},
                                  {.temperature = kHot, .top_p = 0.9F},
                                  {.temperature = kHot, .repetition_penalty = 1.5F, .frequency_penalty = 0.5F},
                                  {.temperature = kHot, .allowed = mask_of(random_ids(30))},
                                  {.temperature = kHot, .stop_ids = random_ids(4, 7)},
                                  {.temperature = kHot, .lock_step = LockStep::tokens},
                                  {.logit_bias = {{3, 2.0F}}, .speculate = 9}};
  for (std::size_t i = 0; i < all.size(); ++i) {
    all[i].max_tokens = 24;
    all[i].seed = i;
    all[i].keep_logits = true;
  }
  return all;
}

/// Each prompt is computed alone, and then so many requests decode together.
Answers answer_all(Decoder decoder, std::size_t together) {
  std::vector<RequestOptions> options = every_kind_of_request();
  if (decoder.model().info().drafter.empty()) options.back().speculate = 0;
  Answers answers;
  while (answers.size() < options.size()) {
    std::vector<Request> requests;
    for (std::size_t i = answers.size(); i < options.size() && requests.size() < together; ++i) {
      requests.emplace_back(decoder.generate(random_ids(3 + 6 * i, i), {.max_tokens = 0})).wait();
    }
    for (std::size_t i = 0; i < requests.size(); ++i) requests[i].extend({}, options[answers.size() + i]);
    do {
      for (Request& request : requests) {
        while (request.waiting()) request.resume({});
      }
    } while (decoder.step());
    for (const Request& request : requests) answers.push_back(read_all(request));
  }
  return answers;
}

void expect_same_bits(const Answers& actual, const Answers& expected) {
  for (std::size_t i = 0; i < expected.size(); ++i) {
    ASSERT_EQ(ids_of(actual[i]), ids_of(expected[i])) << "request " << i;
    for (std::size_t at = 0; at < expected[i].size(); ++at) {
      ASSERT_EQ(actual[i][at].logits, expected[i][at].logits) << "request " << i << ", token " << at;
    }
  }
}

TEST_P(Drafters, NeverChangeABitOfTheLogitsUnderAnyOption) {
  for (const DrafterKind kind : kDrafterKinds) {
    SCOPED_TRACE(name_of(kind));
    const DraftingPair pair(kind);
    const Runtime runtime = make_runtime(on_gpu() ? 0 : 1);
    const Model model = pair.load(runtime);
    const Decoder fixed(model, {.max_running = 8, .cache_tokens = 1024, .share_prefixes = false, .draft_tokens = 7});
    const Decoder free(model, {.max_running = 8, .cache_tokens = 1024, .share_prefixes = false});
    const Decoder plain(Model::load(runtime, pair.target.folder(), {.draft = ""}),
                        {.max_running = 8, .cache_tokens = 1024, .share_prefixes = false});
    const Answers expected = answer_all(plain, 1);
    for (const std::size_t together : {1, 3, 7}) expect_same_bits(answer_all(fixed, together), expected);
    expect_same_bits(answer_all(free, 2), expected);
    EXPECT_GT(fixed.statistics().accepted, 40);
    EXPECT_GT(fixed.statistics().drafted, fixed.statistics().accepted);
  }
}

// The GPU's drafter has the bits of the target only where both took steps of one width.
TEST_P(Drafters, AModelThatDraftsForItselfIsRightAtAnyTemperature) {
  Decoder decoder(DraftingPair(DrafterKind::itself).load(make_runtime()),
                  {.cache_tokens = 1024, .chunk_tokens = 32, .draft_tokens = 3});
  // The drafter has missed the prompt, and catches up over three steps.
  Request request = decoder.generate(random_ids(70), {.max_tokens = 43, .temperature = 1, .top_k = 20, .seed = 1});
  request.wait();
  request.fork({4}, {.max_tokens = 41}).wait();
  const DecoderStatistics counts = decoder.statistics();
  EXPECT_GE(counts.accepted, on_gpu() ? counts.drafted * 3 / 4 : counts.drafted);
  EXPECT_GE(counts.drafted, 60);
}

TEST_P(Drafters, TheNextCycleIsQueuedBeforeTheHostHasSeenTheLastAndNoneAllocates) {
  for (const DrafterKind kind : {DrafterKind::dspark, DrafterKind::mtp}) {
    Decoder decoder(DraftingPair(kind).load(make_runtime()),
                    {.max_running = 8, .cache_tokens = 1024, .draft_tokens = 7});
    Request request = decoder.generate(random_ids(9), {.max_tokens = 240, .temperature = kHot, .seed = 1});
    decoder.step();
    for (std::uint64_t seen = 1; seen < 20; ++seen) {
      while (request.poll()) continue;
      const std::size_t before = allocations();
      decoder.step();
      ASSERT_EQ(decoder.statistics().steps, seen + 2);
      ASSERT_EQ(decoder.statistics().drafted, 7 * (seen + 1));
      ASSERT_TRUE(seen < 5 || allocations() == before);
    }
    EXPECT_GT(decoder.statistics().accepted, 0);
  }
}

TEST_P(Drafters, TheyTakeNoMemoryFromOthersAndGoOnWhileTheLineIsStuck) {
  const Model model = DraftingPair(DrafterKind::mtp).load(make_runtime());
  const RequestOptions options{.max_tokens = 30, .temperature = kHot, .seed = 1};
  for (const int states : {6, 9, 40}) {
    Decoder decoder(
        model, {.max_running = 2, .cache_tokens = 1024, .cache_states = states, .chunk_tokens = 32, .draft_tokens = 3});
    // The first is overtaken for so long that it is overdue, but finds no slot.
    const std::vector requests{decoder.generate(random_ids(220), {.max_tokens = 1}),
                               decoder.generate(random_ids(200, 2), options),
                               decoder.generate(random_ids(200, 3), options)};
    while (decoder.step()) continue;
    EXPECT_EQ(decoder.statistics().pages_taken, 0) << states;
    EXPECT_GT(decoder.statistics().drafted, states == 6 ? 0 : 30) << states;
  }
}

TEST_P(Drafters, AFamilyOfYourOwnMayReadTheTargetsStates) {
  const DraftingPair pair(DrafterKind::itself);
  // It has the target's weights, but for one more block that only looks at what it is given.
  int following = 0;
  const auto describe = [&](const family::Setting& config, const family::HasTensor&, const family::Shape& target) {
    family::Architecture model = family::describe_llama(config);
    model.blocks.emplace_back([&following, target](family::Declarations&) {
      return [&following, target](family::StepBuilder& step, family::Value hidden) {
        if (!step.is_drafting()) following += step.kept("target").width == 2 * target.hidden ? 1 : 0;
        return hidden;
      };
    });
    return family::Drafter{model, {.target_states = {0, family::kFinalState}, .most_tokens = 2}};
  };
  LoadOptions options{.draft_quantize = Quantization::none};
  options.drafters = {{true, [](const auto&, const auto&) { return true; }, describe}};
  Decoder decoder(Model::load(make_runtime(), pair.target.folder(), options), {.cache_tokens = 256, .draft_tokens = 2});
  decoder.generate(random_ids(5), {.max_tokens = 31}).wait();
  EXPECT_GT(following, 0);
  EXPECT_GE(decoder.statistics().accepted, on_gpu() ? 15 : 20);
}

TEST(DrafterFit, AMismatchIsRefusedByName) {
  const auto refusal = [](DrafterKind kind, const CheckpointShape& other, const std::string& members = "{}") {
    return [=] {
      const DraftingPair pair(kind);
      if (pair.drafter) pair.drafter->edit_config(members);
      Model::inspect(TinyCheckpoint(other).folder(), pair.options());
    };
  };
  constexpr DrafterKind kDflash = DrafterKind::dflash;
  EXPECT_THAT(refusal(kDflash, {.hidden = 48}), refuses<CheckpointError>("its hidden size is 40, and not 48"));
  EXPECT_THAT(refusal(kDflash, {.vocabulary = 99}), refuses<CheckpointError>("vocab_size"));
  EXPECT_THAT(refusal(kDflash, {.layers = 1}), refuses<CheckpointError>("target_layer_ids"));
  EXPECT_THAT(refusal(kDflash, {}, R"({"num_target_layers": 3})"), refuses<CheckpointError>("the target has 2 layers"));
  EXPECT_THAT(refusal(kDflash, {}, R"({"architectures": ["DFlash2DraftModel"]})"),
              refuses<CheckpointError>("DFlash 2"));
  EXPECT_THAT(refusal(DrafterKind::dspark, {}, R"({"markov_head_type": "rnn"})"), refuses<CheckpointError>("vanilla"));
  EXPECT_THAT(refusal(DrafterKind::itself, {.vocabulary = 700}),
              refuses<CheckpointError>("has 101 tokens, and not 700"));
  EXPECT_THAT([] { Model::inspect("smollm2-135m", {.draft = "qwen3-8b-dflash"}); }, refuses<CheckpointError>("vocab"));

  const DraftingPair pair(kDflash);
  EXPECT_THAT([&] { Model::inspect(pair.drafter->folder()); }, refuses<CheckpointError>("this is a drafter"));
  const Runtime runtime({.device = Device::cpu, .sms = 1});
  EXPECT_THAT([&] { Decoder(pair.load(runtime), {.draft_tokens = 8}); }, refuses<InvalidArgument>("draft_tokens"));
  EXPECT_THAT([&] { Decoder(Model::load(runtime, pair.target.folder()), {.draft_tokens = 1}); },
              refuses<InvalidArgument>("has no drafter"));
}

TEST(DrafterFit, EachKindHasItsDefaultFormat) {
  const auto bytes = [](const char* target, const LoadOptions& options) {
    return Model::inspect(target, options).drafter_bytes;
  };
  EXPECT_EQ(bytes("qwen3.5-9b", {}), bytes("qwen3.5-9b", {.draft_quantize = Quantization::int4}));
  EXPECT_LT(bytes("qwen3.5-9b", {}), bytes("qwen3.5-9b", {.draft_quantize = Quantization::fp8}));
  for (const char* draft : {"qwen3-8b-dflash", "qwen3-0.6b"}) {
    EXPECT_EQ(bytes("qwen3-8b", {.draft = draft}),
              bytes("qwen3-8b", {.draft = draft, .draft_quantize = Quantization::fp8}));
  }
}

TEST(DrafterFit, ACheckpointsOwnHeadIsTheDefaultAndThePresetsHaveTheirs) {
  DraftingPair pair(DrafterKind::mtp);
  EXPECT_GT(Model::inspect(pair.target.folder()).drafter_bytes, 0);
  EXPECT_EQ(Model::inspect(pair.target.folder(), {.draft = ""}).drafter, "");
  std::vector<double> shares;
  Model::load(Runtime({.device = Device::cpu, .sms = 1}), pair.target.folder(),
              {.progress = [&](std::size_t done, std::size_t total) {
                shares.push_back(static_cast<double>(done) / static_cast<double>(total));
              }});
  EXPECT_TRUE(std::ranges::is_sorted(shares));
  EXPECT_EQ(std::ranges::count(shares, 1.0), 1);
  pair.target.tensors.erase("mtp.norm.weight");
  pair.target.write_tensors();
  EXPECT_THAT([&] { Model::inspect(pair.target.folder()); }, refuses<CheckpointError>("--draft-tokens 0"));

  for (const char* preset : {"qwen3.5-0.8b", "qwen3.5-9b", "qwen3.5-35b-a3b"}) {
    EXPECT_THAT(Model::inspect(preset).drafter, ::testing::HasSubstr(preset));
  }
  // The published drafter has 1.05 billion weights, and the copy of the head 0.62.
  const ModelInfo info = Model::inspect("qwen3-8b", {.draft = "qwen3-8b-dflash"});
  EXPECT_NEAR(static_cast<double>(info.drafter_bytes), 1.67e9, 0.07e9);
}

}  // namespace
}  // namespace everkernel::test
