// Seeded traffic of every kind at once, on a pool that is too small for it.
#include <list>
#include <numeric>
#include <random>

#include "tests/runtime/decode/fixture.hpp"
#include "tests/support/draft_checkpoint.hpp"
#include "tests/support/expert_checkpoint.hpp"

namespace everkernel::test {
namespace {

constexpr std::size_t kLongestPrompt = 70;
constexpr int kMostTokens = 25;

/// A caller's own record of its request.
struct Client {
  [[nodiscard]] Ids items() const { return join(prompt, ids_of(tokens)); }

  Request request;
  Ids prompt;
  RequestOptions options;
  std::size_t earlier = 0;  ///< So much of the prompt is not the turn's own input.
  std::vector<Token> tokens{};
  std::vector<Answer> answers{};
  bool cancelled = false;
};

class Simulation : public DecoderTest {
 protected:
  void SetUp() override {
    DecoderTest::SetUp();
    // One thread, which waits for no other.
    if (!on_gpu()) model = load(make_runtime(1));
  }

  /// The CPU needs no kernel, so it can have a still smaller model, and more clients.
  static CheckpointShape shape() {
    return on_gpu() ? CheckpointShape{} : CheckpointShape{.heads = 1, .kv_heads = 1, .head_dim = 8, .ffn = 8};
  }
  static int scale() { return on_gpu() ? 1 : 3; }

  /// `crowd` clients at most, until `arrivals` have come and gone, after those that come `at_once`.
  void run(const DecoderOptions& options, std::size_t crowd, int arrivals, int at_once = 0) {
    arrivals *= scale();
    Decoder decoder = make_decoder(options);
    for (; at_once > 0; --at_once) arrive(decoder);
    while ((arrivals > 0 || !clients_.empty()) && !HasFailure()) {
      for (int burst = below(4); burst > 0 && arrivals > 0 && clients_.size() < crowd; --burst, --arrivals) {
        arrive(decoder);
      }
      const std::vector<std::size_t> before = lengths();
      const bool busy = decoder.step();
      most_advanced = std::max(most_advanced, std::transform_reduce(before.begin(), before.end(), lengths().begin(), 0,
                                                                    std::plus(), std::less()));
      ASSERT_TRUE(busy || clients_.empty() || std::ranges::any_of(clients_, is_the_callers_turn)) << "It is stuck.";
      clients_.remove_if([&](Client& client) { return !attend(client, arrivals > 0); });
    }
    events_["accepted"] += static_cast<int>(decoder.statistics().accepted);
    events_["rejected"] += static_cast<int>(decoder.statistics().drafted - decoder.statistics().accepted);
    events_["page_taken"] += static_cast<int>(decoder.statistics().pages_taken);
    events_["preempted"] += static_cast<int>(decoder.statistics().preemptions);
    EXPECT_EQ(decoder.statistics().requests, 0);
    EXPECT_EQ(decoder.statistics().free_pages, decoder.statistics().pages);
    EXPECT_EQ(decoder.statistics().free_states, decoder.statistics().states);
  }

  void expect_all_events(int least) {
    for (const char* event :
         {"answer", "cancel", "fork", "rewind", "extend", "token", "accepted", "rejected", "page_taken"}) {
      EXPECT_GT(events_[event], least * scale()) << event;
      RecordProperty(event, events_[event]);
    }
    EXPECT_GT(events_["scored"], least);
  }

  int count_of(const char* event) { return events_[event]; }

  int most_advanced = 0;  ///< Requests that got a token from one step.

 private:
  static bool is_the_callers_turn(const Client& client) { return client.request.waiting() || client.request.finish(); }

  [[nodiscard]] std::vector<std::size_t> lengths() const {
    std::vector<std::size_t> all;
    for (const Client& client : clients_) all.push_back(client.request.length());
    return all;
  }

  int below(std::size_t bound) { return static_cast<int>(random_() % bound); }
  bool one_in(int cases) { return below(cases) == 0; }

  /// From few beginnings, so that prefixes meet, and with an embedding now and then.
  Ids draw_prompt() {
    Ids prompt = join(random_ids(below(50), below(3)), random_ids(1 + below(6), random_()));
    if (one_in(4)) prompt[below(std::min<std::size_t>(prompt.size(), 2))] = -1 - below(2);
    return prompt;
  }

  RequestOptions draw_options() {
    RequestOptions options{.max_tokens = below(kMostTokens + 1), .seed = random_()};
    // The hotter, the more often a drafter with random weights is right.
    if (one_in(2)) options.temperature = model->info().drafter.empty() ? 1 : 4;
    if (one_in(4)) options.top_p = 0.8F;
    if (one_in(5)) options.repetition_penalty = options.frequency_penalty = 1.5F;
    if (one_in(3)) options.stop_ids = random_ids(below(20), random_());
    if (one_in(6)) options.logit_bias[below(kVocabulary)] = 3;
    if (one_in(2)) options.logit_bias[0] = 4;
    if (one_in(6)) options.allowed = masks_[below(masks_.size())];
    if (one_in(6)) options.top_count = 2;
    options.keep_logits = on_gpu() ? !one_in(5) : one_in(3);
    options.keep_hidden = one_in(6);
    if (one_in(3)) options.lock_step = one_in(2) ? LockStep::tokens : LockStep::logits;
    if (one_in(3)) options.speculate = one_in(8) ? kMaxDraftTokens : 1 + below(5);
    options.score_prompt = one_in(8);
    if (one_in(3)) options.priority = below(3) - 1;
    return options;
  }

  void arrive(Decoder& decoder) {
    const Ids prompt = draw_prompt();
    RequestOptions options = draw_options();
    if (one_in(4)) options.scope = "other";
    clients_.push_back({decoder.generate(input_of(prompt), options), prompt, options});
  }

  static void read(Client& client) {
    while (auto token = client.request.poll()) client.tokens.push_back(std::move(*token));
  }

  void answer(Client& client) {
    Answer answer;
    if (one_in(4)) answer.allowed = masks_[below(masks_.size())];
    if (one_in(5)) answer.token = one_in(2) ? 0 : below(kVocabulary);
    client.request.resume(answer);
    client.answers.push_back(answer);
    ++events_["answer"];
  }

  /// One turn of a client. Returns whether it stays.
  bool attend(Client& client, bool may_grow) {
    if (client.request.waiting() && !one_in(3)) answer(client);
    read(client);
    // Many requests favour token 0, so a part of this is often right.
    if (one_in(8)) client.request.propose(Ids(below(one_in(8) ? 40 : 6), 0));
    const bool finished = client.request.finish().has_value();
    if (!one_in(finished ? 2 : 40)) return true;

    const int action = below(may_grow ? 7 : 2);
    const bool has_room = client.request.length() < kLongestPrompt;
    if (action == 1) {
      client.request.cancel();
      client.cancelled |= !finished;
      events_["cancel"] += finished ? 0 : 1;
    } else if (action == 2 && has_room) {
      const Ids more = random_ids(below(3), random_());
      const RequestOptions options = draw_options();
      clients_.push_back(
          {client.request.fork(more, options), join(client.items(), more), options, client.items().size()});
      ++events_["fork"];
    } else if (action == 3) {
      check(client);
      restart(client, one_in(2) && has_room ? client.request.length() : below(client.prompt.size() / 2 + 1) * 2);
    } else if (finished || action == 0) {
      check(client);
      return false;
    }
    return true;
  }

  void restart(Client& client, std::size_t length) {
    Ids kept = client.items();
    length = std::min(length, kLongestPrompt);
    if (length < kept.size()) client.request.rewind(length);
    ++events_[length < kept.size() ? "rewind" : "extend"];
    kept.resize(length);
    const Ids more = one_in(5) ? Ids{-1 - below(2)} : random_ids(below(4) + (length == 0 ? 1 : 0), random_());
    const RequestOptions options = draw_options();
    client.request.extend(input_of(more), options);
    client = {client.request, join(kept, more), options, length};
  }

  void check(const Client& client) {
    if (!client.tokens.empty()) {
      EXPECT_TRUE(as_if_alone(client.prompt, client.options, client.tokens, client.answers));
    }
    if (client.options.score_prompt && (!client.tokens.empty() || client.request.finish() == Finish::length)) {
      EXPECT_TRUE(scored_as_if_alone(client.prompt, client.earlier, client.options, client.request.prompt_scores()));
      ++events_["scored"];
    }
    Ids items = client.items();
    for (std::int32_t& id : items) id = std::max(id, -1);
    EXPECT_EQ(client.request.tokens(), items);

    const Ids ids = ids_of(client.tokens);
    const auto stop = std::ranges::find_first_of(ids, client.options.stop_ids);
    std::optional<Finish> finish;
    if (std::ssize(ids) == client.options.max_tokens && client.request.finish()) finish = Finish::length;
    if (stop != ids.end()) finish = Finish::stop;
    if (client.cancelled) finish = Finish::cancelled;
    EXPECT_EQ(client.request.finish(), finish);
    EXPECT_LE(ids.end() - stop, 1);
    EXPECT_LE(std::ssize(ids), *client.options.max_tokens);
    events_["token"] += static_cast<int>(ids.size());
  }

  std::mt19937 random_{2024};
  std::list<Client> clients_;
  std::map<std::string, int> events_;
  // All allow token 0, so any two allow something together.
  std::array<Mask, 3> masks_{mask_of(join({0}, random_ids(10, 1))), mask_of(join({0}, random_ids(40, 2))),
                             mask_of(join({0}, random_ids(90, 3)))};
};
EVERKERNEL_INSTANTIATE_DECODER_SUITE(Simulation);

TEST_P(Simulation, EveryRequestGetsWhatItGetsAloneAndNoPageLeaks) {
  model = load(model->runtime(), shape());
  run({.cache_tokens = 7 * kPageTokens}, 4, 20);
  run({.cache_tokens = 20 * kPageTokens, .chunk_tokens = 32}, 16, 60);
  run({.cache_tokens = 20 * kPageTokens, .share_prefixes = false}, 16, 40);
  run({.cache_tokens = 64 * kPageTokens, .chunk_tokens = 200, .busy_chunk_tokens = 50}, 60, 200);
  run({.cache_tokens = 12 * 48, .cache_format = {48, KvType::fp8}}, 16, 40);
  expect_all_events(40);
  EXPECT_GT(count_of("preempted"), 40);
}

TEST_P(Simulation, SoItIsWithSlidingWindows) {
  load_with_windows(shape(), 18, {true, true});
  run({.cache_tokens = 3 * kPageTokens}, 4, 20);
  run({.cache_tokens = 14 * kPageTokens}, 16, 50);
  run({.cache_tokens = 14 * kPageTokens, .share_prefixes = false}, 16, 20);
  load_with_windows(shape(), 7, {true, false});
  run({.cache_tokens = 7 * kPageTokens}, 4, 20);
  run({.cache_tokens = 20 * kPageTokens}, 16, 50);
  run({.cache_tokens = 100 * kPageTokens, .chunk_tokens = 32}, 80, 100);
  expect_all_events(20);
}

TEST_P(Simulation, SoItIsWithRecurrentState) {
  CheckpointShape recurrent = shape();
  recurrent.layers = 3;
  recurrent.convolutions = {0, 2};
  model = load(model->runtime(), recurrent);
  run({.cache_tokens = 7 * kPageTokens, .cache_states = 3}, 4, 15);
  run({.cache_tokens = 20 * kPageTokens, .chunk_tokens = 32}, 16, 50);
  run({.cache_states = 24, .share_prefixes = false}, 16, 40);
  expect_all_events(10);
}

TEST_P(Simulation, SoItIsWithADeltaNetAndExperts) {
  CheckpointShape recurrent = shape();
  recurrent.delta_nets = {0};
  if (on_gpu()) recurrent.type = DataType::fp16;
  TinyCheckpoint checkpoint(recurrent);
  // On the GPU a near tie may go another way in a step of another width, so there each row chooses all experts.
  add_experts(checkpoint, 4, on_gpu() ? 4 : 2, 8);
  model = Model::load(model->runtime(), checkpoint.folder());
  run({.cache_tokens = 7 * kPageTokens, .cache_states = 3}, 4, 15);
  run({.cache_tokens = 20 * kPageTokens, .chunk_tokens = 32}, 16, 70);
  expect_all_events(5);
}

TEST_P(Simulation, SoItIsWithEachKindOfDrafter) {
  CheckpointShape target = shape();
  if (on_gpu()) target.type = DataType::fp16;
  for (const DrafterKind kind : kDrafterKinds) {
    SCOPED_TRACE(name_of(kind));
    model = DraftingPair(kind, target).load(model->runtime());
    const int accepted = count_of("accepted");
    run({.cache_tokens = 7 * kPageTokens, .cache_states = 12, .draft_tokens = 3}, 3, 10);
    run({.max_running = 2, .cache_tokens = 20 * kPageTokens, .chunk_tokens = 32, .draft_tokens = 7}, 4, 10);
    run({.cache_tokens = 20 * kPageTokens}, 10, 10);
    EXPECT_GT(count_of("accepted"), accepted + 20);
  }
  expect_all_events(10);
}

TEST_P(Simulation, SoItIsWith200RequestsAtOnce) {
  model = load(model->runtime(), shape());
  run({.max_running = 200, .cache_tokens = 500 * kPageTokens, .chunk_tokens = 2048, .busy_chunk_tokens = 2048}, 260, 40,
      260);
  EXPECT_GT(most_advanced, 128);
  run({.max_running = 200, .cache_tokens = 150 * kPageTokens}, 220, 40, 220);
  expect_all_events(5);
}

}  // namespace
}  // namespace everkernel::test
